// Types and helpers for a generated kernel. The generator defines `real`, LANES and the spec's sizes first.
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

typedef real V __attribute__((vector_size(LANES * sizeof(real)), aligned(sizeof(real)), may_alias));
typedef lane_index Mask __attribute__((vector_size(LANES * sizeof(real))));
#define AT(pointer) (*(V*)(pointer))
#define SPLAT(value) ((value) - (V){0})
#define INLINE static inline __attribute__((always_inline))
#define SEPARATE static __attribute__((noinline))
#define ALIGNED __attribute__((aligned(64)))
#define FENCE
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Mask){__VA_ARGS__})
#endif

enum {
  PANEL = 2 * LANES,  // every channel count is a multiple of this
  SEGMENT = 80,       // edges whose coupling coefficients are held at once; not a power of two, to spread over L1
  SUMS = (HARMONICS + LANES) / LANES * LANES,  // gradients of one edge: each harmonic's, then the distance's
};

// The buffers of one call. A tabulated kernel has the vectors and the table, any other has y and w.
typedef struct {
  long atoms, padded_atoms, edges;
  const int *senders, *rows, *lookup;
  const real *mixing, *vectors, *table, *centre, *stretch, *scale, *y, *w, *x[INPUTS], *g[OUTPUTS];
  real *out[OUTPUTS], *dx[INPUTS], *dvectors, *dy, *dw;
} Call;

// Consecutive receivers and their edges inside the cutoff: the work that one thread takes at a time.
typedef struct {
  long first;
  int atoms, edges, stride;
  int *start, *edge, *sender, *slot;  // slot: the row of the tile's own dx that stands for the sender
  const real** radial;                // the edge's row of the table, or of w
  real *t, *y, *sums, *messages;
} Tile;

INLINE void multiply_rows(int rows, int depth, int width, const real* a, const real* panel, real* c, int add) {
  V low[6], high[6];
#pragma GCC unroll 6
  for (int r = 0; r < rows; r++) low[r] = high[r] = (V){0};
#pragma GCC unroll 2
  for (int k = 0; k < depth; k++) {
    V b0 = AT(panel + k * PANEL), b1 = AT(panel + k * PANEL + LANES);
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++) {
      V value = SPLAT(a[r * depth + k]);
      low[r] += value * b0;
      high[r] += value * b1;
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < rows; r++) {
    AT(c + r * width) = add ? AT(c + r * width) + low[r] : low[r];
    AT(c + r * width + LANES) = add ? AT(c + r * width + LANES) + high[r] : high[r];
  }
}

// c[rows, width] (+)= a[rows, depth] @ b, where b is stored as [width / PANEL][depth][PANEL].
SEPARATE void multiply(int rows, int depth, int width, const real* a, const real* b, real* c, int add) {
  for (int column = 0; column < width; column += PANEL) {
    const real* panel = b + (long)column * depth;
    long r = 0;
#define ROWS(count) multiply_rows(count, depth, width, a + r * depth, panel, c + r * width + column, add), r += count
    while (rows - r >= 6 && rows - r != 8) ROWS(6);
    while (rows - r >= 4) ROWS(4);
    if (rows - r >= 2) ROWS(2);
    if (rows - r) ROWS(1);
  }
}
