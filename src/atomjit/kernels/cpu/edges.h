// The two ends of a step. Forward: positions to edge vectors. Backward: their gradient to forces and virials.

enum { EDGES_AN_ITEM = 1 << 15 };  // fewer are not worth waking a thread for

typedef struct {
  Team team;
  long atoms;  // without the dummy, whose index this also is
  const int *rows, *owners, *senders, *shifts, *numbers;
  const double *positions, *cells;
  const real *filler, *cutoff_squared, *radii;
  int* kept;
  real* vectors;
  _Atomic real* clearance;
} Job;

static void fill(const Job* job, long first, long last) {
  for (long e = first; e < last; e++) {
    job->kept[e] = job->atoms;
    memcpy(job->vectors + 3 * e, job->filler, 3 * sizeof(real));
  }
}

// An atom's edges inside the cutoff come first in its row, in their old order. Returns their least clearance.
static real measure_row(const Job* job, long atom) {
  const double *cell = job->cells + 9 * job->owners[atom], *here = job->positions + 3 * atom;
  real limit = *job->cutoff_squared, clearance = 0, radius = job->radii[job->numbers[atom]];
  long n = job->rows[atom], end = job->rows[atom + 1];
  for (long e = n; e < end; e++) {
    const int* shift = job->shifts + 3 * e;
    const double* there = job->positions + 3L * job->senders[e];
    real v[3];  // formed in float64 and only then cast, so a structure far from the origin loses nothing
    for (int k = 0; k < 3; k++)
      v[k] = there[k] - here[k] + (shift[0] * cell[k] + shift[1] * cell[3 + k] + shift[2] * cell[6 + k]);
    real squared = v[0] * v[0] + v[1] * v[1] + v[2] * v[2];
    for (int k = 0; k < 3; k++) job->vectors[3 * n + k] = v[k];
    job->kept[n] = job->senders[e];
    real cores = radius + job->radii[job->numbers[job->senders[e]]];
    clearance = MIN(squared - cores * cores, clearance);
    n += !(squared >= limit);  // a NaN counts as inside, and spoils the result instead of vanishing
  }
  fill(job, n, end);
  return clearance;
}

static void do_item(Team* team, long item) {
  Job* job = (Job*)team;
  real seen = *job->clearance, clearance = seen;
  for (long atom = job->atoms * item / team->items; atom < job->atoms * (item + 1) / team->items; atom++) {
    real own = measure_row(job, atom);
    clearance = MIN(own, clearance);
  }
  while (clearance < seen && !atomic_compare_exchange_weak(job->clearance, &seen, clearance)) {}
}

static int measure(XLA_FFI_CallFrame* frame) {
  Job* job = calloc(1, sizeof *job);
  if (!job) return 0;
  XLA_FFI_Buffer **in = (XLA_FFI_Buffer**)frame->args.args, **out = (XLA_FFI_Buffer**)frame->rets.rets;
  job->atoms = (*in)->dims[0] - 1, job->rows = NEXT(in);
  job->owners = NEXT(in), job->senders = NEXT(in), job->shifts = NEXT(in), job->numbers = NEXT(in);
  job->positions = NEXT(in), job->cells = NEXT(in), job->filler = NEXT(in), job->cutoff_squared = NEXT(in);
  job->radii = NEXT(in);
  long slots = (*out)->dims[0], edges = job->rows[job->atoms], threads = pool_size(frame);
  job->kept = NEXT(out), job->vectors = NEXT(out), job->clearance = NEXT(out);
  fill(job, edges, slots);
  *job->clearance = 0;
  job->team.do_item = do_item;
  job->team.items = edges / EDGES_AN_ITEM + 1;
  return share_out(frame, &job->team, MIN(threads, job->team.items));
}

// One gradient gives both: it pulls on each edge's two atoms, and its moment is the virial.
static void pull(const XLA_FFI_CallFrame* frame) {
  XLA_FFI_Buffer **in = (XLA_FFI_Buffer**)frame->args.args, **out = (XLA_FFI_Buffer**)frame->rets.rets;
  long atoms = (*in)->dims[0] - 1;
  const int *rows = NEXT(in), *owners = NEXT(in), *senders = NEXT(in);
  const real *vectors = NEXT(in), *gradient = NEXT(in);
  double *forces = out[0]->data, *virials = out[1]->data;
  memset(forces, 0, 3 * out[0]->dims[0] * sizeof(double));
  memset(virials, 0, 9 * out[1]->dims[0] * sizeof(double));
  for (long atom = 0; atom < atoms; atom++) {
    double force[3] = {0}, moment[9] = {0};
    for (long e = rows[atom]; e < rows[atom + 1] && senders[e] < atoms; e++)
      for (int k = 0; k < 3; k++) {
        double g = gradient[3 * e + k];
        force[k] += g;
        forces[3L * senders[e] + k] -= g;
        for (int j = 0; j < 3; j++) moment[3 * j + k] += vectors[3 * e + j] * g;
      }
    for (int k = 0; k < 3; k++) forces[3 * atom + k] += force[k];
    for (int k = 0; k < 9; k++) virials[9 * owners[atom] + k] += moment[k];
  }
}

static int run(XLA_FFI_CallFrame* frame, intptr_t backward) {
  if (!backward) return measure(frame);
  pull(frame);
  return 1;
}
