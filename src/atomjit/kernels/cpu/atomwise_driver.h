// What follows the generated functions of per-atom layers: cutting the atoms into tiles, and running them.

enum { LEAST_ATOMS = 8 };  // for a thread to be worth waking

typedef struct {
  Team team;
  Call call;
  long atoms;
  int backward;
} Job;

static void do_item(Team* team, long tile) {
  Job* job = (Job*)team;
  long first = job->atoms * tile / team->items, last = job->atoms * (tile + 1) / team->items;
  real* scratch = (real*)thread_memory((SCRATCH + 1) * sizeof(real));
  if (!scratch) team->failed = 1;
  else (job->backward ? backward_tile : forward_tile)(&job->call, first, last - first, scratch);
}

// The atoms past the real ones are padding, and get zeros.
static real* take_result(XLA_FFI_Buffer* buffer, long atoms) {
  long width = buffer->dims[1] * buffer->dims[2];
  memset((real*)buffer->data + atoms * width, 0, (buffer->dims[0] - atoms) * width * sizeof(real));
  return buffer->data;
}

static int run(XLA_FFI_CallFrame* frame, int backward) {
  Job* job = calloc(1, sizeof *job);
  if (!job) return 0;
  XLA_FFI_Buffer **in = (XLA_FFI_Buffer**)frame->args.args, **out = (XLA_FFI_Buffer**)frame->rets.rets;
  Call* s = &job->call;
  job->backward = backward;
  job->atoms = *(const int*)NEXT(in);
  s->constants = NEXT(in), s->species = NEXT(in);
  for (int k = 0; k < INPUTS; k++) s->in[k] = NEXT(in);
  for (int k = 0; k < OUTPUTS && backward; k++) s->g[k] = NEXT(in);
  for (int k = 0; k < frame->rets.size; k++) (backward ? s->din : s->out)[k] = take_result(out[k], job->atoms);
  long threads = pool_size(frame);
  threads = MAX(1, MIN(threads, job->atoms / LEAST_ATOMS));
  job->team.do_item = do_item;
  job->team.items = (job->atoms + TILE * threads - 1) / (TILE * threads) * threads;
  return share_out(frame, &job->team, threads);
}
