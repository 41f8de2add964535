// The forward pass. First the weights are packed; then each thread takes its rows through all steps, with no barrier.

struct ForwardDirection : Direction {
  // Results:
  float* outputs;        // [B, T, H], or null
  float* final[STATES];  // [B, H]
};

struct ForwardArguments : Layer {
  ForwardDirection directions[2];
};

// One direction's weights. Each array has an entry at the first gate of each product.
struct ForwardWeights {
  Packed input[G], state[G];
  Matrix biases;  // each gate's, then that of a product that is apart
};

// One thread's scratch memory. `inputs` and `sums` have a row for each line of a few steps, the others for each row.
struct ForwardBuffers {
  Matrix inputs, sums, states, extra, dropped;

  ForwardBuffers(Arena& arena, const Layer& layer)
      : inputs(take_matrix(arena, MOST_ROWS, layer.features)),
        sums(take_matrix(arena, MOST_ROWS, G * layer.width())),
        states(take_matrix(arena, MOST_ROWS, STATES * layer.width())),
        extra(take_matrix(arena, MOST_ROWS, layer.width())),
        dropped(take_matrix(arena, MOST_ROWS, layer.width())) {}
};

// Takes some rows of a chain through all their steps.
struct ForwardTask {
  const Layer& layer;
  const ForwardDirection& d;
  const Schedule& schedule;
  const ForwardWeights& weights;
  const ForwardBuffers in;
  const Gates gates = Gates::of(layer, d);
  const long width = layer.width();

  void run(Span ranks) const {
    const long units = layer.units, steps = schedule.length(ranks.first);
    for (long rank = ranks.first; rank < ranks.end; ++rank) {
      float* const state = in.states[rank - ranks.first];
      clear(state, STATES * width);
      for (int s = 0; s < STATES; ++s) copy(state + s * width, d.initial[s] + schedule.row(rank) * units, units);
      show(rank, -1, state);
    }
    for (long k = 0; k < steps;) {
      Matrix sums = in.sums;
      for (const long end = project(ranks, k); k < end; ++k) {
        step(sums, ranks, k);
        sums = sums.from(schedule.active(ranks, k));
      }
    }
    for (long rank = ranks.first; rank < ranks.end; ++rank)
      for (int s = 0; s < STATES; ++s)
        copy(d.final[s] + schedule.row(rank) * units, in.states[rank - ranks.first] + s * width, units);
  }

  // Starts the sums of as many steps from `first` on as the buffer holds, and returns the step after them.
  long project(Span ranks, long first) const {
    long end = first, lines = 0;
    while (end < schedule.length(ranks.first) && lines + schedule.active(ranks, end) <= MOST_ROWS)
      lines += schedule.active(ranks, end++);
    for (int gate = 0; gate < G; gate += gates.together) {
      for (long k = first, line = 0; k < end && gate < most(1, d.input_masks); ++k)
        for (long rank = ranks.first, last = rank + schedule.active(ranks, k); rank < last; ++rank) {
          const long row = schedule.row(rank);
          const float* const input = layer.input(row, schedule.time(d, rank, k));
          copy_scaled(in.inputs[line++], input, layer.input_dropout(d, row, gate), layer.features);
        }
      multiply(lines, in.inputs, weights.input[gate], {weights.biases[gate], 0}, in.sums.from(0, gate * width));
    }
    return end;
  }

  void step(Matrix sums, Span ranks, long k) const {
    const long rows = schedule.active(ranks, k);
    const Saved saved = d.saved.from(schedule.line(k, ranks.first), width);
    Upcoming upcoming = saved.upcoming_sums(rows, width);
    for (int gate = 0; gate < G; gate += gates.together) {
      Matrix vectors = in.states;
      if (gate >= Cell::EARLY_GATES) make_late_inputs<Cell>(rows, sums, in.states, vectors = in.extra);
      for (long at = 0; d.state_dropout && at < rows; ++at)
        copy_scaled(in.dropped[at], vectors[at], layer.state_dropout(d, schedule.row(ranks.first + at), gate), layer.units);
      const bool is_apart = Cell::LAST_PRODUCT_IS_APART && gate == G - 1;
      const Matrix result = is_apart ? in.extra : sums.from(0, gate * width);
      multiply(rows, d.state_dropout ? in.dropped : vectors, weights.state[gate],
               is_apart ? Matrix{weights.biases[G], 0} : result, result, &upcoming);
    }
    for (long at = 0, rank = ranks.first; at < rows; ++at, ++rank) {
      const long row = schedule.row(rank), ahead = k + MOST_ROWS / rows;
      if (ahead < schedule.length(rank)) {  // each row's later steps lie elsewhere, where the processor wouldn't look
        const long time = schedule.time(d, rank, ahead);
        prefetch(layer.input(row, time), layer.features);
        if (d.outputs) prefetch(d.outputs + (row * layer.steps + time) * layer.units, layer.units);
      }
      const bool counts = layer.counts(row, schedule.time(d, rank, k));
      advance(sums[at], in.extra[at], in.states[at], saved.from(at, width), counts);
      show(rank, k, in.states[at]);
    }
  }

  // The products are in the sums already. Adding -0 changes no number, so the compiler drops it.
  INLINE static Cell cell_at(const float* sums, const float* states, Value* products, long stride, long width) {
    Cell cell;
    UNROLL for (int gate = 0; gate < G; ++gate) cell.sums[gate] = load(sums + gate * stride), products[gate] = all(-0.f);
    UNROLL for (int s = 0; s < STATES; ++s) cell.state[s] = load(states + s * width);
    return cell;
  }

  template <typename TheCell>
  void make_late_inputs(long rows, Matrix sums, Matrix states, Matrix late) const {
    if constexpr (TheCell::EARLY_GATES < G)
      for (long at = 0; at < rows; ++at)
        for (long unit = 0; unit < width; unit += LANES) {
          Value products[G];
          TheCell cell = cell_at(sums[at] + unit, states[at] + unit, products, gates.stride, width);
          store(late[at] + unit, cell.late_input(products));
        }
  }

  INLINE void advance(const float* sums, const float* extra, float* states, Saved saved, bool counts) const {
    const long stride = gates.stride, width = this->width;  // a store could change a member, for all the compiler knows
    for (long unit = 0; unit < width; unit += LANES) {
      Value products[G];
      Cell cell = cell_at(sums + unit, states + unit, products, stride, width);
      if (Cell::HAS_EXTRA) (HAS_LATE_GATE ? cell.extra : products[G - 1]) = load(extra + unit);
      UNROLL for (int s = 0; s < STATES; ++s)
        if (saved.sums) store(saved.states + s * width + unit, cell.state[s]);
      cell.forward(products);
      UNROLL for (int s = 0; s < STATES; ++s)
        if (counts) store(states + s * width + unit, cell.state[s]);
      if (!saved.sums) continue;
      UNROLL for (int gate = 0; gate < G; ++gate) store(saved.sums + gate * width + unit, cell.sums[gate]);
      if (Cell::HAS_EXTRA) store(saved.states + Saved::EXTRA * width + unit, cell.extra);
    }
  }

  INLINE void show(long rank, long k, const float* state) const {
    if (!d.outputs) return;
    const Span times = schedule.shown(d, rank, k);
    for (long time = times.first; time < times.end; ++time)
      copy_scaled(d.outputs + (schedule.row(rank) * layer.steps + time) * layer.units, state, nullptr, layer.units);
  }
};

// The job, as cpu/tasks.h describes one.
class Forward {
 public:
  Forward(const ForwardArguments& layer, long threads) : layer(layer), threads(threads), chains(layer, threads) {}

  void lay_out(Arena& arena) {
    chains.lay_out(arena, layer);
    for (int d = 0; d < layer.direction_count; ++d) {
      const Gates gates = Gates::of(layer, layer.directions[d]);
      for (int gate = 0; gate < G; gate += gates.together) {
        weights[d].input[gate] = Packed::take(arena, layer.features, gates.columns);
        weights[d].state[gate] = Packed::take(arena, layer.units, gates.columns);
      }
      weights[d].biases = {arena.take((G + 1) * layer.width()), layer.width()};
    }
    Arena one;
    ForwardBuffers(one, layer);
    buffer_bytes = one.used, buffers = (long)arena.take<char>(threads * buffer_bytes);
  }

  void plan() {
    chains.plan(layer);
    const long vector_bytes = chains.lines(layer) * layer.width() * 4;
    for (int d = 0; d < layer.direction_count; ++d) {
      prefer_huge_pages(layer.directions[d].saved.sums, G * vector_bytes);
      prefer_huge_pages(layer.directions[d].saved.states, Saved::STATE_VECTORS * vector_bytes);
      prefer_huge_pages(layer.directions[d].outputs, layer.rows * layer.steps * layer.units * 4);
    }
  }

  long opening_tasks() const { return layer.direction_count * G; }
  long chain_count() const { return chains.count; }
  long phases(long) const { return 1; }
  long tasks(long, long) const { return chains.shares; }
  long closing_tasks() const { return 0; }

  // Packs a gate's share of the weights.
  void open(long task) const {
    const Direction& d = layer.directions[task / G];
    const ForwardWeights& own = weights[task / G];
    const Gates gates = Gates::of(layer, d);
    const long units = layer.units, part = task % G % gates.together, gate = task % G - part;
    own.input[gate].fill({d.kernel + gate * units, G * units}, part, gates.together);
    own.state[gate].fill({d.recurrent_kernel + gate * units, G * units}, part, gates.together);
    if (part) return;
    const bool is_last = gate + gates.together == G;
    clear(own.biases[gate], (gates.together + is_last) * layer.width());
    if (d.bias) copy(own.biases[gate], d.bias + gate * units, gates.columns);
    if (d.recurrent_bias) add_scaled(own.biases[gate + is_last], d.recurrent_bias + gate * units, nullptr, units);
  }

  void run(long chain, long, long share, long worker) const {
    const int d = chains.direction(chain);
    const Schedule& schedule = chains.schedules[chain];
    Arena arena = {buffers + worker * buffer_bytes};
    const ForwardTask task = {layer, layer.directions[d], schedule, weights[d], {arena, layer}};
    in_tiles(schedule.share(share, chains.shares, {0, layer.steps}), [&](Span ranks) { task.run(ranks); });
  }

  void close(long) const {}

 private:
  const ForwardArguments& layer;
  const long threads;
  Chains chains;
  ForwardWeights weights[2];
  long buffers, buffer_bytes;
};

EXPORT bool forward(const long* words, const Pool* pool) { return run_layer<Forward, ForwardArguments>(words, *pool); }
EXPORT_TO_XLA(forward)
