#include "objc.h"

#include <string.h>

#include <mutex>
#include <vector>

namespace {

enum { MAX_SELECTORS = 256 };

ObjcSelector selectors[MAX_SELECTORS];
thread_local std::vector<std::vector<Object *>> *pools;

// Never destroyed: threads outlive main.
std::vector<Class *> &classes() {
  static auto *all = new std::vector<Class *>;
  return *all;
}

bool is_selector(const void *address) { return address >= selectors && address < selectors + MAX_SELECTORS; }

void check_alive(const Object *object) {
  if (object->references <= 0) reject("%s is used after its last release", object->isa->name);
}

__attribute__((destructor)) void reject_leaks() {
  for (Class *each : classes())
    if (each->alive && !each->lasts && !unfinished_work) reject("%ld of %s leaked", each->alive.load(), each->name);
}

void *answer_for_nil() { return nullptr; }

}  // namespace

std::atomic<long> unfinished_work;

Object::Object(Class *its_class) : isa(its_class) {
  if (isa) isa->alive++;
}

Class::Class(const char *name, bool lasts) : Object(nullptr), name(name), lasts(lasts) {
  classes().push_back(this);
  define("retain", [](Object *self, Selector) { return retain(self); });
  define("release", [](Object *self, Selector) { release(self); });
  define("respondsToSelector:",
         [](Object *self, Selector, Selector asked) { return self->isa->methods.count(asked->name) > 0; });
}

void check(const Object *object, const Class &expected) {
  if (!object || object->isa != &expected) reject("an argument is not the %s that it should be", expected.name);
  check_alive(object);
}

void hold(Object *object) {
  check_alive(object);
  object->references++;
}

void release(Object *object) {
  check_alive(object);
  if (--object->references) return;
  object->dealloc();
  object->isa->alive--;
}

void add_to_pool(Object *object) {
  if (!pools || pools->empty()) reject("%s is autoreleased with no pool, and leaked", object->isa->name);
  pools->back().push_back(object);
}

EXPORT void *objc_autoreleasePoolPush() {
  if (!pools) pools = new std::vector<std::vector<Object *>>;
  pools->emplace_back();
  return (void *)pools->size();
}

EXPORT void objc_autoreleasePoolPop(void *pool) {
  if (!pools || pool != (void *)pools->size()) reject("a pool ends out of turn");
  for (Object *object : pools->back()) release(object);
  pools->pop_back();
}

EXPORT Class *objc_getClass(const char *name) {
  for (Class *each : classes())
    if (!strcmp(each->name, name)) return each;
  return nullptr;
}

EXPORT Selector sel_registerName(const char *name) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  Selector selector = selectors;
  while (*selector->name && strcmp(selector->name, name)) selector++;
  if (!*selector->name) snprintf(selector->name, sizeof selector->name, "%s", name);
  return selector;
}

// x86-64 passes the place for a returned structure first. Apple silicon has one objc_msgSend for all, and so do we.
extern "C" __attribute__((used)) void *find_method(void *first, void *second, void *third) {
  Object *receiver = (Object *)(is_selector(second) ? first : second);
  Selector selector = (Selector)(is_selector(second) ? second : third);
  if (!is_selector(selector)) reject("a message has no selector");
  if (!receiver) return (void *)answer_for_nil;
  check_alive(receiver);
  Class *owner = receiver->isa ? receiver->isa : (Class *)receiver;
  auto found = owner->methods.find(std::string(receiver->isa ? "" : "+") + selector->name);
  if (found == owner->methods.end()) reject("%s has the unknown selector %s", owner->name, selector->name);
  if (!pools || pools->empty()) reject("%s is sent with no pool, so what it autoreleases is leaked", selector->name);
  return found->second.function;
}

// No method takes a floating-point argument.
asm(R"(
  .text
  .globl objc_msgSend
  .type objc_msgSend, @function
objc_msgSend:
  push %rdi; push %rsi; push %rdx; push %rcx; push %r8; push %r9; push %rax
  call find_method
  pop %r11; pop %r9; pop %r8; pop %rcx; pop %rdx; pop %rsi; pop %rdi
  jmp *%rax
)");

// For tests: the type of the method, or null if no class has it.
EXPORT const char *double_signature(const char *selector) {
  for (Class *each : classes())
    for (std::string name : {std::string(selector), std::string("+") + selector})
      if (each->methods.count(name)) return each->methods[name].signature.c_str();
  return nullptr;
}

EXPORT long double_alive(const char *name) { return objc_getClass(name)->alive; }
