// The forward pass. First the weights are packed; then each thread takes its rows through all steps, with no barrier.

struct ForwardDirection : Direction {
  // Results:
  float* outputs;        // [B, T, H], or null
  float* final[STATES];  // [B, H]
};

struct ForwardArguments : Layer {
  ForwardDirection directions[2];
};

class Forward {
 public:
  Forward(const ForwardArguments& layer, long threads)
      : layer(layer), threads(threads), shares(shares_of(layer, threads)), width(layer.width()) {}

  void lay_out(Arena& arena) {
    schedule.lay_out(arena, layer);
    for (int d = 0; d < layer.direction_count; ++d) {
      for (Packed& gate : weights[d].input) gate = Packed::take(arena, layer.features, layer.units);
      for (Packed& gate : weights[d].state) gate = Packed::take(arena, layer.units, layer.units);
      weights[d].biases = {arena.take((G + 1) * width), width};
    }
    Arena one;
    Buffers(one, layer);
    buffer_bytes = one.used, buffers = (long)arena.take<char>(threads * buffer_bytes);
  }

  void plan() {
    schedule.plan();
    for (int d = 0; d < layer.direction_count; ++d) {
      prefer_huge_pages(layer.directions[d].saved, schedule.line(layer.steps) * SavedLine::VECTORS * width * 4);
      prefer_huge_pages(layer.directions[d].outputs, layer.rows * layer.steps * layer.units * 4);
    }
  }

  long phases() const { return 2; }
  long tasks(long phase) const { return layer.direction_count * (phase ? shares : G); }

  void run(long phase, long task, long worker) {
    const int d = task % layer.direction_count, part = task / layer.direction_count;
    if (!phase) return pack(layer.directions[d], weights[d], part);
    Arena arena = {buffers + worker * buffer_bytes};
    const Buffers own(arena, layer);
    in_tiles(schedule.share(part, shares, {0, layer.steps}),
             [&](Span ranks) { run_tile(layer.directions[d], weights[d], own, ranks); });
  }

 private:
  struct Weights {
    Packed input[G], state[G];
    Matrix biases;  // each gate's, then that of a product that is apart
  };

  // One thread's. `inputs` and `sums` have a row for each line of a few steps, and the others one for each row.
  struct Buffers {
    Matrix inputs, sums, states, extra, dropped;

    Buffers(Arena& arena, const Layer& layer)
        : inputs(take_matrix(arena, MOST_ROWS, layer.features)),
          sums(take_matrix(arena, MOST_ROWS, G * layer.width())),
          states(take_matrix(arena, MOST_ROWS, STATES * layer.width())),
          extra(take_matrix(arena, MOST_ROWS, layer.width())),
          dropped(take_matrix(arena, MOST_ROWS, layer.width())) {}
  };

  const ForwardArguments& layer;
  const long threads, shares, width;
  Schedule schedule;
  Weights weights[2];
  long buffers, buffer_bytes;

  void pack(const Direction& d, const Weights& own, int gate) const {
    const long units = layer.units;
    own.input[gate].fill({d.kernel + gate * units, G * units});
    own.state[gate].fill({d.recurrent_kernel + gate * units, G * units});
    clear(own.biases[gate], gate == G - 1 ? 2 * width : width);
    if (d.bias) copy(own.biases[gate], d.bias + gate * units, units);
    if (d.recurrent_bias) add_scaled(own.biases[gate + (gate == G - 1)], d.recurrent_bias + gate * units, nullptr, units);
  }

  void run_tile(const ForwardDirection& d, const Weights& own, const Buffers& in, Span ranks) const {
    const long units = layer.units, steps = schedule.length(ranks.first);
    for (long rank = ranks.first; rank < ranks.end; ++rank) {
      float* const state = in.states[rank - ranks.first];
      clear(state, STATES * width);
      for (int s = 0; s < STATES; ++s) copy(state + s * width, d.initial[s] + schedule.row(rank) * units, units);
      show(d, rank, -1, state);
    }
    for (long k = 0; k < steps;) {
      Matrix sums = in.sums;
      for (const long end = project(d, own, in, ranks, k); k < end; ++k) {
        step(d, own, in, sums, ranks, k);
        sums = sums.from(schedule.active(ranks, k));
      }
    }
    for (long rank = ranks.first; rank < ranks.end; ++rank)
      for (int s = 0; s < STATES; ++s)
        copy(d.final[s] + schedule.row(rank) * units, in.states[rank - ranks.first] + s * width, units);
  }

  // Starts the sums of as many steps from `first` on as the buffer holds, and returns the step after them.
  long project(const Direction& d, const Weights& own, const Buffers& in, Span ranks, long first) const {
    long end = first, lines = 0;
    while (end < schedule.length(ranks.first) && lines + schedule.active(ranks, end) <= MOST_ROWS)
      lines += schedule.active(ranks, end++);
    for (int gate = 0; gate < G; ++gate) {
      for (long k = first, line = 0; k < end && gate < most(1, d.input_masks); ++k)
        for (long rank = ranks.first, last = rank + schedule.active(ranks, k); rank < last; ++rank) {
          const long row = schedule.row(rank);
          const float* const input = layer.input(row, schedule.time(d, rank, k));
          copy_scaled(in.inputs[line++], input, layer.input_dropout(d, row, gate), layer.features);
        }
      multiply(lines, in.inputs, own.input[gate], {own.biases[gate], 0}, in.sums.from(0, gate * width));
    }
    return end;
  }

  void step(const ForwardDirection& d, const Weights& own, const Buffers& in, Matrix sums, Span ranks, long k) const {
    const long rows = schedule.active(ranks, k), width = this->width;
    const Matrix saved = Matrix{d.saved, d.saved ? SavedLine::VECTORS * width : 0}.from(schedule.line(k, ranks.first));
    Upcoming upcoming = {saved[0], saved[rows]};
    for (int gate = 0; gate < G; ++gate) {
      Matrix vectors = in.states;
      if (gate >= Cell::EARLY_GATES) make_late_inputs<Cell>(rows, sums, in.states, vectors = in.extra);
      for (long at = 0; d.state_dropout && at < rows; ++at)
        copy_scaled(in.dropped[at], vectors[at], layer.state_dropout(d, schedule.row(ranks.first + at), gate), layer.units);
      const bool is_apart = Cell::LAST_PRODUCT_IS_APART && gate == G - 1;
      const Matrix result = is_apart ? in.extra : sums.from(0, gate * width);
      multiply(rows, d.state_dropout ? in.dropped : vectors, own.state[gate],
               is_apart ? Matrix{own.biases[G], 0} : result, result, &upcoming);
    }
    for (long at = 0, rank = ranks.first; at < rows; ++at, ++rank) {
      const long row = schedule.row(rank), ahead = k + MOST_ROWS / rows;
      if (ahead < schedule.length(rank)) {  // each row's later steps lie elsewhere, where the processor wouldn't look
        const long time = schedule.time(d, rank, ahead);
        prefetch(layer.input(row, time), layer.features);
        if (d.outputs) prefetch(d.outputs + (row * layer.steps + time) * layer.units, layer.units);
      }
      advance(sums[at], in.extra[at], in.states[at], saved[at], layer.counts(row, schedule.time(d, rank, k)), width);
      show(d, rank, k, in.states[at]);
    }
  }

  // The products are in the sums already. Adding -0 changes no number, so the compiler drops it.
  INLINE static Cell cell_at(const float* sums, const float* states, Value* products, long width) {
    Cell cell;
    UNROLL for (int gate = 0; gate < G; ++gate) cell.sums[gate] = load(sums + gate * width), products[gate] = all(-0.f);
    UNROLL for (int s = 0; s < STATES; ++s) cell.state[s] = load(states + s * width);
    return cell;
  }

  template <typename TheCell>
  void make_late_inputs(long rows, Matrix sums, Matrix states, Matrix late) const {
    if constexpr (TheCell::EARLY_GATES < G)
      for (long at = 0; at < rows; ++at)
        for (long unit = 0; unit < width; unit += LANES) {
          Value products[G];
          TheCell cell = cell_at(sums[at] + unit, states[at] + unit, products, width);
          store(late[at] + unit, cell.late_input(products));
        }
  }

  INLINE static void advance(const float* sums, const float* extra, float* states, float* saved, bool counts, long width) {
    for (long unit = 0; unit < width; unit += LANES) {
      Value products[G];
      Cell cell = cell_at(sums + unit, states + unit, products, width);
      if (Cell::HAS_EXTRA) (HAS_LATE_GATE ? cell.extra : products[G - 1]) = load(extra + unit);
      UNROLL for (int s = 0; s < STATES; ++s)
        if (saved) store(saved + (SavedLine::BEFORE + s) * width + unit, cell.state[s]);
      cell.forward(products);
      UNROLL for (int s = 0; s < STATES; ++s)
        if (counts) store(states + s * width + unit, cell.state[s]);
      if (!saved) continue;
      UNROLL for (int gate = 0; gate < G; ++gate) store(saved + (SavedLine::SUMS + gate) * width + unit, cell.sums[gate]);
      if (Cell::HAS_EXTRA) store(saved + SavedLine::EXTRA * width + unit, cell.extra);
    }
  }

  INLINE void show(const ForwardDirection& d, long rank, long k, const float* state) const {
    if (!d.outputs) return;
    const Span times = schedule.shown(d, rank, k);
    for (long time = times.first; time < times.end; ++time)
      copy_scaled(d.outputs + (schedule.row(rank) * layer.steps + time) * layer.units, state, nullptr, layer.units);
  }
};

EXPORT bool forward(const long* words, const Pool* pool) { return run_layer<Forward, ForwardArguments>(words, *pool); }
EXPORT_TO_XLA(forward)
