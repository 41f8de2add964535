// The backward pass. It takes the steps from the last to the first, in chunks of a few hundred lines.
//
// In each phase some tasks take their rows through one chunk, and leave the gradients of its sums. Other tasks multiply
// those of the chunk before, while they are in the cache, to get the gradients of the weights and of the input. Chunks
// depend on the batch alone, and one task adds a chunk to a weight's gradient, so threads don't change its rounding.

struct BackwardDirection : Direction {
  float* d_outputs;        // [B, T, H], or null
  float* d_final[STATES];  // [B, H], each or null
  // Results:
  float* d_sequences;  // or null
  Operands d;          // dropout has none. With a null `kernel`, no weight has one.
};

struct BackwardArguments : Layer {
  BackwardDirection directions[2];
};

class Backward {
 public:
  Backward(const BackwardArguments& layer, long threads)
      : layer(layer), threads(threads), shares(shares_of(layer, threads)), width(layer.width()) {}

  void lay_out(Arena& arena) {
    schedule.lay_out(arena, layer);
    chunk_ends = arena.take<long>(layer.steps + 1);
    const long lines = most(CHUNK_LINES, layer.rows), features = layer.features, units = layer.units;
    for (int at = 0; at < layer.direction_count; ++at) {
      const BackwardDirection& d = layer.directions[at];
      Progress& own = progress[at];
      for (Packed& gate : own.input) gate = Packed::take(arena, d.d_sequences ? units : 0, features);
      for (Packed& gate : own.state) gate = Packed::take(arena, units, units);
      for (Matrix& gate : own.d_weights) gate = take_matrix(arena, d.d.kernel ? features + units + 2 : 0, width);
      own.d_states = take_matrix(arena, layer.rows, STATES * width);
      for (Chunk& chunk : own.chunks) {
        chunk.d_sums = take_matrix(arena, lines, (G + Cell::LAST_PRODUCT_IS_APART) * width);
        chunk.inputs = take_matrix(arena, lines, most(1, d.input_masks) * (features + 1));
        chunk.states = take_matrix(arena, lines, (state_vector(d, G - 1) + 1) * (units + 1));
      }
    }
    Arena one;
    Buffers(one, layer);
    buffer_bytes = one.used, buffers = (long)arena.take<char>(threads * buffer_bytes);
  }

  void plan() {
    schedule.plan();
    chunk_ends[chunks = 0] = schedule.longest();
    for (long k = chunk_ends[0]; k > 0; chunk_ends[++chunks] = k)
      for (const long end = schedule.line(k--); k > 0 && end - schedule.line(k - 1) <= CHUNK_LINES;) --k;
    for (int at = 0; at < layer.direction_count; ++at)
      prefer_huge_pages(layer.directions[at].d_sequences, layer.rows * layer.steps * layer.features * 4);
  }

  // One prepares, one for each chunk and one more compute, and one hands over the results.
  long phases() const { return chunks + 3; }

  long tasks(long phase) const {
    const long chunk = phase - 1;
    if (phase == 0 || phase == phases() - 1) return layer.direction_count * (G + 1);
    const long products = chunk ? weight_tasks() + divide_up(lines_in(chunk - 1), MOST_ROWS) : 0;
    return layer.direction_count * ((chunk < chunks ? shares : 0) + products);
  }

  void run(long phase, long task, long worker) {
    const BackwardDirection& d = layer.directions[task % layer.direction_count];
    const Progress& own = progress[task % layer.direction_count];
    Arena arena = {buffers + worker * buffer_bytes};
    const Buffers in(arena, layer);
    const long chunk = phase - 1, own_shares = chunk < chunks ? shares : 0, part = task / layer.direction_count;
    if (phase == 0) part < G ? prepare_gate(d, own, part) : prepare_rows(d, own);
    else if (phase == phases() - 1) part < G ? finish_gate(d, own, part) : finish_rows(d, own);
    else if (part < own_shares) recur(d, own, in, chunk, part);
    else if (part - own_shares < weight_tasks()) add_to_weights(d, own, in, chunk - 1, part - own_shares);
    else pass_to_inputs(d, own, in, chunk - 1, part - own_shares - weight_tasks());
  }

 private:
  static constexpr long CHUNK_LINES = 256, TASK_COLUMNS = 64;

  // A row for each line. The inputs and the states are what the gates multiplied, after dropout. Each vector ends in a
  // 1, so that the product which gives a kernel's gradient gives its bias's too.
  struct Chunk {
    Matrix d_sums, inputs, states;
  };

  struct Progress {
    Packed input[G], state[G];  // each gate's weights, transposed
    Matrix d_weights[G];        // the rows of the kernel, the bias, the recurrent kernel and the recurrent bias
    Matrix d_states;            // by rank
    Chunk chunks[2];
  };

  // One thread's.
  struct Buffers {
    Matrix product;
    Packed d_sums;

    Buffers(Arena& arena, const Layer& layer)
        : product(take_matrix(arena, MOST_ROWS, most(layer.features, layer.units))),
          d_sums(Packed::take(arena, CHUNK_LINES, TASK_COLUMNS)) {}
  };

  const BackwardArguments& layer;
  const long threads, shares, width;
  Schedule schedule;
  Progress progress[2];
  long chunks, *chunk_ends, buffers, buffer_bytes;

  Span steps_of(long chunk) const { return {chunk_ends[chunk + 1], chunk_ends[chunk]}; }
  long lines_in(long chunk) const { return schedule.line(chunk_ends[chunk]) - schedule.line(chunk_ends[chunk + 1]); }
  long weight_tasks() const { return G * divide_up(layer.units, TASK_COLUMNS); }

  // Where in a chunk's line a gate finds the state that it multiplied, and the gradient of that product.
  static int state_vector(const Direction& d, int gate) { return d.state_dropout ? gate : gate >= Cell::EARLY_GATES; }
  static int product_vector(int gate) { return gate + (Cell::LAST_PRODUCT_IS_APART && gate == G - 1); }

  void prepare_gate(const BackwardDirection& d, const Progress& own, int gate) const {
    const long units = layer.units;
    own.input[gate].fill(Matrix{d.kernel + gate * units, G * units}.transposed());
    own.state[gate].fill(Matrix{d.recurrent_kernel + gate * units, G * units}.transposed());
    if (d.d.kernel) clear(own.d_weights[gate].data, (layer.features + units + 2) * own.d_weights[gate].stride);
  }

  void prepare_rows(const BackwardDirection& d, const Progress& own) const {
    for (long rank = 0; rank < layer.rows; ++rank) {
      const long row = schedule.row(rank), size = layer.steps * layer.features;
      clear(own.d_states[rank], STATES * width);
      for (int s = 0; s < STATES; ++s)
        if (d.d_final[s]) copy(own.d_states[rank] + s * width, d.d_final[s] + row * layer.units, layer.units);
      if (d.d_sequences && schedule.length(rank) < layer.steps) clear(d.d_sequences + row * size, size);
    }
  }

  void finish_gate(const BackwardDirection& d, const Progress& own, int gate) const {
    const long features = layer.features, units = layer.units;
    const Matrix from = own.d_weights[gate];
    if (!d.d.kernel) return;
    for (long k = 0; k < features; ++k) copy(d.d.kernel + (k * G + gate) * units, from[k], units);
    for (long k = 0; k < units; ++k) copy(d.d.recurrent_kernel + (k * G + gate) * units, from[features + 1 + k], units);
    if (d.d.bias) copy(d.d.bias + gate * units, from[features], units);
    if (d.d.recurrent_bias) copy(d.d.recurrent_bias + gate * units, from[features + (gate == G - 1) * (units + 1)], units);
  }

  void finish_rows(const BackwardDirection& d, const Progress& own) const {
    for (long rank = 0; rank < layer.rows; ++rank) {
      add_outputs(d, rank, -1, own.d_states[rank]);
      for (int s = 0; s < STATES; ++s)
        copy(d.d.initial[s] + schedule.row(rank) * layer.units, own.d_states[rank] + s * width, layer.units);
    }
  }

  INLINE void add_outputs(const BackwardDirection& d, long rank, long k, float* d_state) const {
    if (!d.d_outputs) return;
    const Span times = schedule.shown(d, rank, k);
    for (long time = times.first; time < times.end; ++time)
      add_scaled(d_state, d.d_outputs + (schedule.row(rank) * layer.steps + time) * layer.units, nullptr, layer.units);
  }

  void recur(const BackwardDirection& d, const Progress& own, const Buffers& in, long chunk, long share) const {
    const Span steps = steps_of(chunk);
    const Chunk& whole = own.chunks[chunk % 2];
    in_tiles(schedule.share(share, shares, steps), [&](Span ranks) {
      for (long k = least(steps.end, schedule.length(ranks.first)) - 1; k >= steps.first; --k) {
        const long line = schedule.line(k, ranks.first) - schedule.line(steps.first);
        step(d, own, in, {whole.d_sums.from(line), whole.inputs.from(line), whole.states.from(line)}, ranks, k);
      }
    });
  }

  void step(const BackwardDirection& d, const Progress& own, const Buffers& in, Chunk lines, Span ranks, long k) const {
    const long rows = schedule.active(ranks, k);
    const Matrix d_states = own.d_states.from(ranks.first);
    const Matrix all_saved = {d.saved, SavedLine::VECTORS * width}, saved = all_saved.from(schedule.line(k, ranks.first));
    const Matrix next = all_saved.from(schedule.line(most(0, k - 1), ranks.first));
    Upcoming upcoming = {next[0], next[rows]};
    for (long at = 0, rank = ranks.first; at < rows; ++at, ++rank) {
      const long row = schedule.row(rank), time = schedule.time(d, rank, k);
      if (k) {  // each row's next step lies elsewhere, where the processor wouldn't look
        const long next = schedule.time(d, rank, k - 1);
        if (d.d_outputs) prefetch(d.d_outputs + (row * layer.steps + next) * layer.units, layer.units);
        if (d.d.kernel) prefetch(layer.input(row, next), layer.features);
      }
      add_outputs(d, rank, k, d_states[at]);
      retreat(saved[at], d_states[at], lines.d_sums[at], layer.counts(row, time), width);
      if (d.d.kernel) note_factors(d, row, time, saved[at], lines.inputs[at], lines.states[at]);
    }
    for (int gate = G - 1; gate >= 0; --gate) {
      const Matrix d_products = lines.d_sums.from(0, product_vector(gate) * width);
      const bool is_late = gate >= Cell::EARLY_GATES, is_direct = !is_late && !d.state_dropout;
      multiply(rows, d_products, own.state[gate], is_direct ? d_states : ZEROS, is_direct ? d_states : in.product, &upcoming);
      for (long at = 0; at < rows && !is_direct; ++at) {
        const float* const dropout = layer.state_dropout(d, schedule.row(ranks.first + at), gate);
        if (is_late) retreat_late<Cell>(saved[at], in.product[at], dropout, d_states[at], lines.d_sums[at]);
        else add_scaled(d_states[at], in.product[at], dropout, layer.units);
      }
    }
  }

  INLINE static Cell cell_at(const float* saved, long width) {
    Cell cell = {};
    UNROLL for (int gate = 0; gate < G; ++gate) cell.sums[gate] = load(saved + (SavedLine::SUMS + gate) * width);
    UNROLL for (int s = 0; s < STATES; ++s) cell.state[s] = load(saved + (SavedLine::BEFORE + s) * width);
    if (Cell::HAS_EXTRA) cell.extra = load(saved + SavedLine::EXTRA * width);
    return cell;
  }

  // A step that doesn't count gets zeros from above, and the gradient passes it by.
  INLINE static void retreat(const float* saved, float* d_states, float* d_sums, bool counts, long width) {
    for (long unit = 0; unit < width; unit += LANES) {
      Cell cell = cell_at(saved + unit, width);
      UNROLL for (int s = 0; s < STATES; ++s) cell.d_state[s] = counts ? load(d_states + s * width + unit) : all(0.f);
      cell.backward();
      UNROLL for (int s = 0; s < STATES; ++s) {
        float* const d_state = d_states + s * width + unit;
        store(d_state, counts ? cell.d_state[s] : cell.d_state[s] + load(d_state));
      }
      UNROLL for (int gate = 0; gate < G; ++gate) store(d_sums + gate * width + unit, cell.d_sums[gate]);
      if (Cell::LAST_PRODUCT_IS_APART) store(d_sums + G * width + unit, cell.d_last_product);
    }
  }

  template <typename TheCell>
  void retreat_late(const float* saved, float* d_late, const float* dropout, float* d_state, float* d_sums) const {
    if constexpr (TheCell::EARLY_GATES < G) {
      copy_scaled(d_late, d_late, dropout, layer.units);
      for (long unit = 0; unit < width; unit += LANES) {
        TheCell cell = cell_at(saved + unit, width);
        cell.d_state[0] = load(d_state + unit);
        UNROLL for (int gate = 0; gate < G; ++gate) cell.d_sums[gate] = load(d_sums + gate * width + unit);
        cell.late_backward(load(d_late + unit));
        store(d_state + unit, cell.d_state[0]);
        UNROLL for (int gate = 0; gate < G; ++gate) store(d_sums + gate * width + unit, cell.d_sums[gate]);
      }
    }
  }

  INLINE void note_factors(const Direction& d, long row, long time, const float* saved, float* inputs, float* states) const {
    const long features = layer.features, units = layer.units;
    for (int gate = 0; gate < most(1, d.input_masks); ++gate, inputs += features + 1) {
      copy_scaled(inputs, layer.input(row, time), layer.input_dropout(d, row, gate), features);
      inputs[features] = 1.f;
    }
    for (int gate = 0; gate < G; ++gate) {
      if (gate && state_vector(d, gate) == state_vector(d, gate - 1)) continue;
      const float* const state = saved + (gate < Cell::EARLY_GATES ? SavedLine::BEFORE : SavedLine::EXTRA) * width;
      copy_scaled(states, state, layer.state_dropout(d, row, gate), units);
      states[units] = 1.f, states += units + 1;
    }
  }

  // Adds a chunk's part to some columns of one gate's weights.
  void add_to_weights(const BackwardDirection& d, const Progress& own, const Buffers& in, long chunk, long task) const {
    const long features = layer.features, units = layer.units, gate = task % G, column = task / G * TASK_COLUMNS;
    const bool is_apart = product_vector(gate) != gate;
    const Chunk& lines = own.chunks[chunk % 2];
    const Matrix d_kernel = own.d_weights[gate].from(0, column), d_recurrent = d_kernel.from(features + 1);
    for (long line = 0; d.d.kernel && line < lines_in(chunk); line += CHUNK_LINES) {
      const long count = least(CHUNK_LINES, lines_in(chunk) - line);
      const Packed d_sums = {in.d_sums.data, count, least(TASK_COLUMNS, width - column)};
      const Matrix inputs = lines.inputs.from(line, gate % most(1, d.input_masks) * (features + 1));
      const Matrix states = lines.states.from(line, state_vector(d, gate) * (units + 1));
      d_sums.fill(lines.d_sums.from(line, gate * width + column));
      multiply(features + 1, inputs.transposed(), d_sums, d_kernel, d_kernel);
      if (is_apart) d_sums.fill(lines.d_sums.from(line, product_vector(gate) * width + column));
      multiply(units + is_apart, states.transposed(), d_sums, d_recurrent, d_recurrent);
    }
  }

  // The input's gradient, for some lines of a chunk.
  void pass_to_inputs(const BackwardDirection& d, const Progress& own, const Buffers& in, long chunk, long task) const {
    if (!d.d_sequences) return;
    const long first = task * MOST_ROWS, count = least(MOST_ROWS, lines_in(chunk) - first), features = layer.features;
    long rows[MOST_ROWS], times[MOST_ROWS];
    for (long at = 0, k = steps_of(chunk).first, line = schedule.line(k) + first; at < count; ++at, ++line) {
      while (line >= schedule.line(k + 1)) ++k;
      rows[at] = schedule.row(line - schedule.line(k)), times[at] = schedule.time(d, line - schedule.line(k), k);
    }
    for (long at = 0; at < count; ++at) prefetch(d.d_sequences + (rows[at] * layer.steps + times[at]) * features, features);
    const bool is_by_gate = d.input_masks > 1;
    for (int gate = 0; gate < G; ++gate) {
      const Matrix d_sums = own.chunks[chunk % 2].d_sums.from(first, gate * width);
      multiply(count, d_sums, own.input[gate], gate && !is_by_gate ? in.product : ZEROS, in.product);
      for (long at = 0; at < count && (is_by_gate || gate == G - 1); ++at) {
        float* const d_input = d.d_sequences + (rows[at] * layer.steps + times[at]) * features;
        const float* const dropout = layer.input_dropout(d, rows[at], gate);
        if (is_by_gate && gate) add_scaled(d_input, in.product[at], dropout, features);
        else copy_scaled(d_input, in.product[at], dropout, features);
      }
    }
  }
};

EXPORT bool backward(const long* words, const Pool* pool) { return run_layer<Backward, BackwardArguments>(words, *pool); }
EXPORT_TO_XLA(backward)
