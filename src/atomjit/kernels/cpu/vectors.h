// Vector types and arithmetic for generated kernels. The generator defines `real`, `lane_index` and sizes first.
#include <math.h>
#include <string.h>

typedef real V __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));
typedef lane_index Mask __attribute__((vector_size(VECTOR_BYTES)));
#define AT(pointer) (*(V*)(pointer))
#define SPLAT(value) ((value) - (V){0})
#define INLINE static inline __attribute__((always_inline))
#define SEPARATE static __attribute__((noinline))
#define ALIGNED __attribute__((aligned(64)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
// Keeps a value that is used twice in a register; GCC would load it for each use.
#if defined(__AVX2__) && VECTOR_BYTES == 32 && !defined(__clang__)
#define HOLD(v) __asm__("" : "+v"(v))
#else
#define HOLD(v)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Mask){__VA_ARGS__})
#endif

// For float32 only.
INLINE V root(V v) {
  for (int k = 0; k < LANES; k++) v[k] = sqrtf(v[k]);
  return v;
}

enum { PANEL = 2 * LANES };  // the width of every matrix is a multiple of this

INLINE void multiply_rows(int rows, int depth, const real* a, long a_row, const real* panel, real* c, long c_row, int add) {
  V low[6], high[6];
#pragma GCC unroll 6
  for (int r = 0; r < rows; r++) low[r] = high[r] = (V){0};
#pragma GCC unroll 2
  for (int k = 0; k < depth; k++) {
    V b0 = AT(panel + k * PANEL), b1 = AT(panel + k * PANEL + LANES);
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++) {
      V value = SPLAT(a[r * a_row + k]);
      low[r] += value * b0;
      high[r] += value * b1;
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < rows; r++) {
    if (add) low[r] += AT(c + r * c_row), high[r] += AT(c + r * c_row + LANES);
    AT(c + r * c_row) = low[r];
    AT(c + r * c_row + LANES) = high[r];
  }
}

// c[rows, width] (+)= a[rows, depth] @ b, where b is stored as [width / PANEL][depth][PANEL].
// The rows of a and c are a_row and c_row apart.
SEPARATE void multiply(int rows, int depth, int width, const real* a, long a_row, const real* b, real* c, long c_row, int add) {
  for (int column = 0; column < width; column += PANEL) {
    const real* panel = b + (long)column * depth;
    long r = 0;
#define ROWS(count) multiply_rows(count, depth, a + r * a_row, a_row, panel, c + r * c_row + column, c_row, add), r += count
    while (rows - r >= 6 && rows - r != 8) ROWS(6);
    while (rows - r >= 4) ROWS(4);
    if (rows - r >= 2) ROWS(2);
    if (rows - r) ROWS(1);
  }
}
