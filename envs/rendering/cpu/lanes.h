// What `cover.h` and `resolve.h` share. Clang maps these vectors to the CPU's own: AVX, SSE or NEON.
typedef float Floats __attribute__((vector_size(32)));
typedef int Ints __attribute__((vector_size(32)));
typedef unsigned Bits __attribute__((vector_size(32)));
typedef long long Keys __attribute__((vector_size(64)));
typedef Floats StoredFloats __attribute__((aligned(4)));  // Arrays are not aligned to a whole vector.
typedef Keys StoredKeys __attribute__((aligned(8)));
const int LANES = 8;
const Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7};
const Floats ZERO = {};

auto floats = [](Ints a) { return __builtin_convertvector(a, Floats); };
auto ints = [](Floats a) { return __builtin_convertvector(a, Ints); };
auto magnitude = [](Floats a) { return __builtin_elementwise_abs(a); };
auto lesser = [](auto a, auto b) { return a < b ? a : b; };  // Both give b if a is NaN.
auto greater = [](auto a, auto b) { return a > b ? a : b; };
auto set_lanes = [&](Ints mask) { return unsigned(__builtin_reduce_or(mask & (1 << LANE))); };
auto of = [](const auto& vector, int lane) { return ((const __typeof__(+vector[0])*)&vector)[lane]; };
auto root = [](Floats a) { return __builtin_elementwise_sqrt(a); };
auto brightness_of = [&](Floats light) { return 0.07f + 0.93f * root(light); };
