// A double of the Objective-C runtime: classes, messages, reference counts and autorelease pools.
#pragma once

#include <atomic>
#include <map>
#include <string>

#include "reject.h"
#include "signature.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

struct ObjcSelector {
  char name[64];
};
typedef ObjcSelector *Selector;

struct Class;

// Its memory is never reused, so that a message after the last release is always noticed.
struct Object {
  Class *isa;
  std::atomic<int> references{1};

  explicit Object(Class *its_class);
  virtual void dealloc() {}
};

struct Method {
  void *function;
  std::string signature;
};

// A class answers its own messages from the same table as its instances', under a selector that starts with `+`.
struct Class : Object {
  const char *name;
  bool lasts;  // whether a process may end with some alive
  std::atomic<long> alive{0};
  std::map<std::string, Method> methods;

  Class(const char *name, bool lasts);

  template <typename Lambda>
  void define(const char *selector, Lambda method) {
    methods[selector] = {(void *)+method, signature(+method)};
  }
};

// Rejects nil, a released object, and one of another class.
void check(const Object *object, const Class &expected);
void hold(Object *object);
void release(Object *object);
void add_to_pool(Object *object);

template <typename T>
T *retain(T *object) {
  hold(object);
  return object;
}

template <typename T>
T *autorelease(T *object) {
  add_to_pool(object);
  return object;
}

// Leaks are not counted while the GPU has work, which holds what it uses.
extern std::atomic<long> unfinished_work;
