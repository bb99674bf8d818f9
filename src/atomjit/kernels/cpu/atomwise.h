// What the generated functions of per-atom layers work on. They are float32 only.

typedef struct {
  const real *constants, *in[INPUTS], *g[OUTPUTS];
  real *out[OUTPUTS], *din[INPUTS];
  const int* species;
} Call;

INLINE real total(V v) {
  real sum = 0;
  for (int k = 0; k < LANES; k++) sum += v[k];
  return sum;
}

INLINE V choose(Mask which, V yes, V no) { return (V)((which & (Mask)yes) | (~which & (Mask)no)); }

// 1 / (1 + exp(-x)), to about two units in the last place. A NaN passes through.
INLINE V sigmoid(V x) {
  x = choose(x > 80, SPLAT(-80.0f), choose(x < -80, SPLAT(80.0f), -x));
  V shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;  // adding this rounds to a whole number
  V r = x - n * 0.693359375f + n * 2.12194440e-4f;                   // log 2, in two parts
  V series = ((((r * (1 / 5040.0f) + 1 / 720.0f) * r + 1 / 120.0f) * r + 1 / 24.0f) * r + 1 / 6.0f) * r + 0.5f;
  V power_of_two = (V)(((Mask)shifted - (Mask)SPLAT(0x1.8p23f) + 127) << 23);
  return 1 / (1 + ((series * r + 1) * r + 1) * power_of_two);
}

// Near zero the difference would cancel, and a norm that follows would magnify the error, so a series takes over.
INLINE V hyperbolic_tangent(V x) {
  V s = x * x;
  V series = ((((s * (-1382 / 155925.0f) + 62 / 2835.0f) * s - 17 / 315.0f) * s + 2 / 15.0f) * s - 1 / 3.0f) * s * x + x;
  return choose(s < 0.16f, series, 2 * sigmoid(2 * x) - 1);
}

// As `multiply`, with a matrix for each element, `size` apart. An element's rows are gathered, to share each reading of it.
SEPARATE void multiply_by_element(const int* species, long atoms, long size, int rows, int depth, int width,
                                  const real* a, long a_row, const real* b, real* c, long c_row, int add) {
  enum { GATHERED = 18 };
  real in[GATHERED][depth] ALIGNED, out[GATHERED][width] ALIGNED, *homes[GATHERED];
  char done[TILE] = {0};
  for (long lead = 0; lead < atoms; lead++) {
    if (done[lead]) continue;
    int count = 0;
    for (long row = lead * rows; row < atoms * rows; row++) {
      if (species[row / rows] == species[lead]) {
        done[row / rows] = 1, homes[count] = c + row * c_row;
        for (int k = 0; k < depth; k += LANES) AT(in[count] + k) = AT(a + row * a_row + k);
        count++;
      }
      if (count < GATHERED && row + 1 < atoms * rows) continue;
      multiply(count, depth, width, in[0], depth, b + species[lead] * size, out[0], width, 0);
      for (int n = 0; n < count; n++)
        for (int k = 0; k < width; k += LANES)
          if (add) AT(homes[n] + k) += AT(out[n] + k); else AT(homes[n] + k) = AT(out[n] + k);
      count = 0;
    }
  }
}
