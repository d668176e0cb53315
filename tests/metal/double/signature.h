// A function's type as text, much as Objective-C encodes it.
#pragma once

#include <stdint.h>

#include <string>

// Of what no case below covers: a structure, by its size.
template <typename T>
struct Code {
  static std::string text() { return "{" + std::to_string(sizeof(T)) + "}"; }
};

#define CODE(parameters, T, code)              \
  template <parameters>                        \
  struct Code<T> {                             \
    static std::string text() { return code; } \
  };
CODE(, void, "v")
CODE(, bool, "B")
CODE(, int32_t, "i")
CODE(, uint32_t, "I")
CODE(, int64_t, "q")
CODE(, uint64_t, "Q")
CODE(, float, "f")
CODE(, double, "d")
CODE(, const char *, "*")
CODE(, void *, "^v")
CODE(, const void *, "r^v")
CODE(, struct ObjcSelector *, ":")
CODE(typename T, T *, "@")
CODE(typename T, T **, "^@")
#undef CODE

template <typename Result, typename... Parameters>
std::string signature(Result (*)(Parameters...)) {
  return (Code<Result>::text() + ... + Code<Parameters>::text());
}
