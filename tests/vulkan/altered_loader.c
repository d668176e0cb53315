// A loader in front of the real one (REAL_LOADER), which acts as VULKAN_ACTS says. It is read anew at every call.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan_core.h>

#define REPLACED(F)                                                                                               \
  F(GetDeviceProcAddr) F(GetPhysicalDeviceProperties) F(GetPhysicalDeviceFeatures2) F(CmdPipelineBarrier)         \
  F(WaitForFences) F(AllocateMemory)
#define DECLARE(name) static PFN_vk##name real##name;
REPLACED(DECLARE)

static int acts(const char *how) { return getenv("VULKAN_ACTS") && strstr(getenv("VULKAN_ACTS"), how); }

static void GetPhysicalDeviceProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties *properties) {
  realGetPhysicalDeviceProperties(device, properties);
  if (acts("discrete")) properties->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  if (acts("discrete")) strcpy(properties->deviceName, "A card");
  if (acts("old")) properties->apiVersion = VK_API_VERSION_1_1;
}

static void GetPhysicalDeviceFeatures2(VkPhysicalDevice device, VkPhysicalDeviceFeatures2 *features) {
  realGetPhysicalDeviceFeatures2(device, features);
  for (VkBaseOutStructure *link = features->pNext; link && acts("no bytes"); link = link->pNext)
    if (link->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES)
      ((VkPhysicalDeviceVulkan12Features *)link)->storageBuffer8BitAccess = VK_FALSE;
}

static void CmdPipelineBarrier(VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after,
                               VkDependencyFlags flags, uint32_t count, const VkMemoryBarrier *barriers, uint32_t buffer_count,
                               const VkBufferMemoryBarrier *buffers, uint32_t image_count, const VkImageMemoryBarrier *images) {
  if (!acts("no barriers"))
    realCmdPipelineBarrier(commands, before, after, flags, count, barriers, buffer_count, buffers, image_count, images);
}

static VkResult WaitForFences(VkDevice device, uint32_t count, const VkFence *fences, VkBool32 all, uint64_t timeout) {
  VkResult result = realWaitForFences(device, count, fences, all, timeout);
  return acts("lost") ? VK_ERROR_DEVICE_LOST : result;
}

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info, const VkAllocationCallbacks *host,
                               VkDeviceMemory *memory) {
  return acts("full") ? VK_ERROR_OUT_OF_DEVICE_MEMORY : realAllocateMemory(device, info, host, memory);
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name);

static PFN_vkVoidFunction replaced(const char *name, PFN_vkVoidFunction real) {
#define REPLACE(function)                    \
  if (real && !strcmp(name, "vk" #function)) { \
    real##function = (PFN_vk##function)real;   \
    return (PFN_vkVoidFunction)function;       \
  }
  REPLACED(REPLACE)
  return real;
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name) {
  return replaced(name, realGetDeviceProcAddr(device, name));
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char *name) {
  PFN_vkGetInstanceProcAddr real = dlsym(dlopen(REAL_LOADER, RTLD_NOW | RTLD_DEEPBIND), "vkGetInstanceProcAddr");
  return replaced(name, real(instance, name));
}
