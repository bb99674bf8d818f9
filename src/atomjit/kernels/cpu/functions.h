// Functions of float32 vectors, each good to a few units in the last place. A NaN passes through.

INLINE V choose(Mask which, V yes, V no) { return (V)((which & (Mask)yes) | (~which & (Mask)no)); }
INLINE V truth(Mask which) { return (V)(which & (Mask)SPLAT(1.0f)); }
INLINE V magnitude(V x) { return (V)((Mask)x & 0x7fffffff); }
INLINE V larger(V a, V b) { return choose((a > b) | (a != a), a, b); }
INLINE V smaller(V a, V b) { return choose((a < b) | (a != a), a, b); }

INLINE V clipped(V x, real bound) {
#if VECTOR_BYTES == 32 && defined(__AVX__)
  return __builtin_ia32_minps256(SPLAT(bound), __builtin_ia32_maxps256(SPLAT(-bound), x));
#else
  return choose(x > bound, SPLAT(bound), choose(x < -bound, SPLAT(-bound), x));
#endif
}

// For the rare ones.
#define BY_LANE(name, formula) \
  SEPARATE V name(V x, V y) { for (int k = 0; k < LANES; k++) { real a = x[k], b = y[k]; x[k] = formula; } return x; }
BY_LANE(each_arccos, acosf(a))
BY_LANE(each_arcsin, asinf(a))
BY_LANE(each_arctan2, atan2f(a, b))
BY_LANE(each_floor, floorf(a))

#define ROUNDER 0x1.8p23f  // adding this rounds to a whole number, which is then in the lowest bits

// 2^(n + f), with a minimax polynomial for f between -1/2 and 1/2.
INLINE V bounded_exponential(V x) {
  V shifted = x * 1.44269502f + (ROUNDER + 127), n = shifted - (ROUNDER + 127);  // with an exponent's bias
  V f = (x - n * 0.693359375f) * 1.44269502f + n * 3.06131866e-4f;                // so that no digit is lost
  V series = (((f * 0.00132647272f + 0.00967151281f) * f + 0.0555073374f) * f + 0.240222421f) * f + 0.693146978f;
  return (series * f + 1) * (V)((Mask)shifted << 23);
}

INLINE V exponential(V x) { return choose(x < -87, (V){0}, choose(x > 88, SPLAT(INFINITY), bounded_exponential(x))); }

INLINE V exponential_less_one(V x) {
  V series = ((((x * (1 / 5040.0f) + 1 / 720.0f) * x + 1 / 120.0f) * x + 1 / 24.0f) * x + 1 / 6.0f) * x + 0.5f;
  return choose(magnitude(x) < 0.35f, (series * x + 1) * x, exponential(x) - 1);
}

INLINE V sigmoid(V x) { return 1 / (1 + bounded_exponential(clipped(-x, 80))); }

INLINE V silu_slope(V x) {
  V s = sigmoid(x);
  return s + x * s * (1 - s);
}

// Near zero the difference would cancel, and a norm that follows would magnify the error, so a series takes over.
INLINE V hyperbolic_tangent(V x) {
  V s = x * x;
  V series = ((((s * (-1382 / 155925.0f) + 62 / 2835.0f) * s - 17 / 315.0f) * s + 2 / 15.0f) * s - 1 / 3.0f) * s * x + x;
  return choose(s < 0.16f, series, 2 * sigmoid(2 * x) - 1);
}

// x is 2^n m with m near one, and log m = 2 atanh((m - 1) / (m + 1)).
INLINE V logarithm(V x) {
  Mask n = ((Mask)x - (Mask)SPLAT(0.70710678f)) >> 23;
  V m = (V)((Mask)x - (n << 23)), q = (m - 1) / (m + 1), s = q * q;
  V series = (((s * (2 / 9.0f) + 2 / 7.0f) * s + 2 / 5.0f) * s + 2 / 3.0f) * s * q + 2 * q;
  V found = __builtin_convertvector(n, V) * 0.69314718f + series;
  return choose((x > 0) & (x < INFINITY), found, choose(x == 0, SPLAT(-INFINITY), choose(x > 0, x, SPLAT(NAN))));
}

// The last term gives back what rounding the sum lost.
INLINE V logarithm_of_one_plus(V x) {
  V sum = 1 + x;
  return logarithm(sum) + choose(magnitude(x) < 0.9f, (x - (sum - 1)) * (1 - x), (V){0});
}

INLINE V power(V x, V y) { return exponential(y * logarithm(x)); }

// sin(x + quarters pi / 2)
INLINE V sine(V x, int quarters) {
  V shifted = x * 0.636619772f + ROUNDER, n = shifted - ROUNDER;
  V r = x - n * 1.5703125f - n * 4.83751297e-4f - n * 7.54978995e-8f, s = r * r;  // pi / 2, in three parts
  V odd = (((s * (1 / 362880.0f) - 1 / 5040.0f) * s + 1 / 120.0f) * s - 1 / 6.0f) * s * r + r;
  V even = ((((s * (-1 / 3628800.0f) + 1 / 40320.0f) * s - 1 / 720.0f) * s + 1 / 24.0f) * s - 0.5f) * s + 1;
  Mask quarter = (Mask)shifted + quarters;
  V found = choose((quarter & 1) == 0, odd, even);
  return choose((quarter & 2) == 0, found, -found);
}

// Taylor's series near zero, and formula 7.1.26 of Abramowitz and Stegun beyond.
INLINE V error_function(V x) {
  V s = x * x, t = 1 / (1 + 0.3275911f * magnitude(x));
  V series = (((((s * (1 / 9360.0f) - 1 / 1320.0f) * s + 1 / 216.0f) * s - 1 / 42.0f) * s + 0.1f) * s - 1 / 3.0f) * s + 1;
  V tail = ((((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f) * t;
  V far = 1 - tail * exponential(-s);
  return choose(s < 0.4f, 1.128379167f * x * series, choose(x < 0, -far, far));
}
