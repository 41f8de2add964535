// The backward pass. Each chain takes its steps from the last to the first, in chunks of many lines.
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

constexpr long TASK_COLUMNS = 64;

// A short chunk stays in the core's caches. But each one reads and writes all of the weights' gradients.
INLINE long chunk_lines(const Layer& layer) { return layer.is_wide() ? 192 : 128; }

// Where in a chunk's line a gate finds the state that it multiplied, and the gradient of that product.
INLINE int state_vector(const Direction& d, int gate) { return d.state_dropout ? gate : gate >= Cell::EARLY_GATES; }
INLINE int product_vector(int gate) { return gate + (Cell::LAST_PRODUCT_IS_APART && gate == G - 1); }

// One direction's weights, transposed. Each array has an entry at the first gate of each product.
struct BackwardWeights {
  Packed input[G], state[G];
};

// A row for each line. The inputs and the states are what the gates multiplied, after dropout. Each vector ends in a 1,
// so that the product which gives a kernel's gradient gives its bias's too.
struct Chunk {
  Matrix d_sums, inputs, states;

  INLINE Chunk from(long line) const { return {d_sums.from(line), inputs.from(line), states.from(line)}; }
};

// What a chain carries from chunk to chunk.
struct Progress {
  Matrix d_weights[G];  // of each product: the rows of the kernel, the bias, the recurrent kernel and the recurrent bias
  Matrix d_states;      // by rank
  Chunk chunks[2];
  long chunk_count, *chunk_ends;

  Span steps_of(long chunk) const { return {chunk_ends[chunk + 1], chunk_ends[chunk]}; }
  long lines_in(long chunk, const Schedule& schedule) const {
    return schedule.line(chunk_ends[chunk]) - schedule.line(chunk_ends[chunk + 1]);
  }
};

// One thread's scratch memory.
struct BackwardBuffers {
  Matrix product;
  Packed d_sums;

  BackwardBuffers(Arena& arena, const Layer& layer)
      : product(take_matrix(arena, MOST_ROWS, most(layer.features, layer.units))),
        d_sums(Packed::take(arena, chunk_lines(layer), TASK_COLUMNS)) {}
};

// One task of a chain.
struct BackwardTask {
  const Layer& layer;
  const BackwardDirection& d;
  const Schedule& schedule;
  const BackwardWeights& weights;
  const Progress& own;
  const BackwardBuffers in;
  const Gates gates = Gates::of(layer, d);
  const long width = layer.width();

  void prepare_rows() const {
    for (long rank = 0; rank < schedule.rows; ++rank) {
      const long row = schedule.row(rank), size = layer.steps * layer.features;
      clear(own.d_states[rank], STATES * width);
      for (int s = 0; s < STATES; ++s)
        if (d.d_final[s]) copy(own.d_states[rank] + s * width, d.d_final[s] + row * layer.units, layer.units);
      if (d.d_sequences && schedule.length(rank) < layer.steps) clear(d.d_sequences + row * size, size);
    }
  }

  void finish_rows() const {
    for (long rank = 0; rank < schedule.rows; ++rank) {
      add_outputs(rank, -1, own.d_states[rank]);
      for (int s = 0; s < STATES; ++s)
        copy(d.d.initial[s] + schedule.row(rank) * layer.units, own.d_states[rank] + s * width, layer.units);
    }
  }

  INLINE void add_outputs(long rank, long k, float* d_state) const {
    if (!d.d_outputs) return;
    const Span times = schedule.shown(d, rank, k);
    for (long time = times.first; time < times.end; ++time)
      add_scaled(d_state, d.d_outputs + (schedule.row(rank) * layer.steps + time) * layer.units, nullptr, layer.units);
  }

  void recur(long chunk, long share, long shares) const {
    const Span steps = own.steps_of(chunk);
    in_tiles(schedule.share(share, shares, steps), [&](Span ranks) {
      for (long k = least(steps.end, schedule.length(ranks.first)) - 1; k >= steps.first; --k)
        step(own.chunks[chunk % 2].from(schedule.line(k, ranks.first) - schedule.line(steps.first)), ranks, k);
    });
  }

  void step(Chunk lines, Span ranks, long k) const {
    const long rows = schedule.active(ranks, k);
    const Matrix d_states = own.d_states.from(ranks.first);
    const Saved saved = d.saved.from(schedule.line(k, ranks.first), width);
    const Saved earlier = d.saved.from(schedule.line(most(0, k - 1), ranks.first), width);
    Upcoming upcoming = earlier.upcoming_sums(rows, width);
    for (long at = 0, rank = ranks.first; at < rows; ++at, ++rank) {
      const long row = schedule.row(rank), time = schedule.time(d, rank, k);
      if (k) {  // each row's next step lies elsewhere, where the processor wouldn't look
        const long next = schedule.time(d, rank, k - 1);
        if (d.d_outputs) prefetch(d.d_outputs + (row * layer.steps + next) * layer.units, layer.units);
        if (d.d.kernel) prefetch(layer.input(row, next), layer.features);
      }
      prefetch(earlier.from(at, width).states, Saved::STATE_VECTORS * width);
      add_outputs(rank, k, d_states[at]);
      retreat(saved.from(at, width), d_states[at], lines.d_sums[at], layer.counts(row, time));
      if (d.d.kernel) note_factors(row, time, saved.from(at, width), lines.inputs[at], lines.states[at]);
    }
    for (int gate = G - gates.together; gate >= 0; gate -= gates.together) {
      const Matrix d_products = lines.d_sums.from(0, product_vector(gate) * width);
      const bool is_late = gate >= Cell::EARLY_GATES, is_direct = !is_late && !d.state_dropout;
      const Matrix result = is_direct ? d_states : in.product;
      multiply(rows, d_products, weights.state[gate], is_direct ? d_states : ZEROS, result, &upcoming);
      for (long at = 0; at < rows && !is_direct; ++at) {
        const float* const dropout = layer.state_dropout(d, schedule.row(ranks.first + at), gate);
        if (is_late) retreat_late<Cell>(saved.from(at, width), in.product[at], dropout, d_states[at], lines.d_sums[at]);
        else add_scaled(d_states[at], in.product[at], dropout, layer.units);
      }
    }
  }

  INLINE static Cell cell_at(Saved saved, long unit, long width) {
    Cell cell = {};
    UNROLL for (int gate = 0; gate < G; ++gate) cell.sums[gate] = load(saved.sums + gate * width + unit);
    UNROLL for (int s = 0; s < STATES; ++s) cell.state[s] = load(saved.states + s * width + unit);
    if (Cell::HAS_EXTRA) cell.extra = load(saved.states + Saved::EXTRA * width + unit);
    return cell;
  }

  // A step that doesn't count gets zeros from above, and the gradient passes it by. The last vector goes first, since
  // its padding may fall on the next gate's first units.
  INLINE void retreat(Saved saved, float* d_states, float* d_sums, bool counts) const {
    const long stride = gates.stride, width = this->width;
    for (long unit = width - LANES; unit >= 0; unit -= LANES) {
      Cell cell = cell_at(saved, unit, width);
      UNROLL for (int s = 0; s < STATES; ++s) cell.d_state[s] = counts ? load(d_states + s * width + unit) : all(0.f);
      cell.backward();
      UNROLL for (int s = 0; s < STATES; ++s) {
        float* const d_state = d_states + s * width + unit;
        store(d_state, counts ? cell.d_state[s] : cell.d_state[s] + load(d_state));
      }
      UNROLL for (int gate = 0; gate < G; ++gate) store(d_sums + gate * stride + unit, cell.d_sums[gate]);
      if (Cell::LAST_PRODUCT_IS_APART) store(d_sums + G * stride + unit, cell.d_last_product);
    }
  }

  template <typename TheCell>
  void retreat_late(Saved saved, float* d_late, const float* dropout, float* d_state, float* d_sums) const {
    if constexpr (TheCell::EARLY_GATES < G) {
      copy_scaled(d_late, d_late, dropout, layer.units);
      for (long unit = 0; unit < width; unit += LANES) {
        TheCell cell = cell_at(saved, unit, width);
        cell.d_state[0] = load(d_state + unit);
        UNROLL for (int gate = 0; gate < G; ++gate) cell.d_sums[gate] = load(d_sums + gate * width + unit);
        cell.late_backward(load(d_late + unit));
        store(d_state + unit, cell.d_state[0]);
        UNROLL for (int gate = 0; gate < G; ++gate) store(d_sums + gate * width + unit, cell.d_sums[gate]);
      }
    }
  }

  INLINE void note_factors(long row, long time, Saved saved, float* inputs, float* states) const {
    const long features = layer.features, units = layer.units;
    for (int gate = 0; gate < most(1, d.input_masks); ++gate, inputs += features + 1) {
      copy_scaled(inputs, layer.input(row, time), layer.input_dropout(d, row, gate), features);
      inputs[features] = 1.f;
    }
    for (int gate = 0; gate < G; ++gate) {
      if (gate && state_vector(d, gate) == state_vector(d, gate - 1)) continue;
      const float* const state = saved.states + (gate < Cell::EARLY_GATES ? 0 : Saved::EXTRA) * width;
      copy_scaled(states, state, layer.state_dropout(d, row, gate), units);
      states[units] = 1.f, states += units + 1;
    }
  }

  // Adds a chunk's part to some columns of one product's weights.
  void add_to_weights(long chunk, long task) const {
    const long features = layer.features, units = layer.units, pieces = divide_up(gates.columns, TASK_COLUMNS);
    const long gate = task / pieces, column = task % pieces * TASK_COLUMNS, all_lines = own.lines_in(chunk, schedule);
    const bool is_apart = product_vector(gate) != gate;
    const Matrix d_kernel = own.d_weights[gate].from(0, column), d_recurrent = d_kernel.from(features + 1);
    for (long line = 0; line < all_lines; line += chunk_lines(layer)) {
      const Chunk lines = own.chunks[chunk % 2].from(line);
      const long count = least(chunk_lines(layer), all_lines - line);
      const Packed d_sums = {in.d_sums.data, count, least(TASK_COLUMNS, round_up(gates.columns, LANES) - column)};
      const Matrix inputs = lines.inputs.from(0, gate % most(1, d.input_masks) * (features + 1));
      const Matrix states = lines.states.from(0, state_vector(d, gate) * (units + 1));
      d_sums.fill(lines.d_sums.from(0, gate * width + column));
      multiply(features + 1, inputs.transposed(), d_sums, chunk || line ? d_kernel : ZEROS, d_kernel);
      if (is_apart) d_sums.fill(lines.d_sums.from(0, product_vector(gate) * width + column));
      multiply(units + is_apart, states.transposed(), d_sums, chunk || line ? d_recurrent : ZEROS, d_recurrent);
    }
  }

  // The input's gradient, for some lines of a chunk.
  void pass_to_inputs(long chunk, long task) const {
    const long first = task * MOST_ROWS, features = layer.features;
    const long count = least(MOST_ROWS, own.lines_in(chunk, schedule) - first);
    long rows[MOST_ROWS], times[MOST_ROWS];
    for (long at = 0, k = own.steps_of(chunk).first, line = schedule.line(k) + first; at < count; ++at, ++line) {
      while (line >= schedule.line(k + 1)) ++k;
      rows[at] = schedule.row(line - schedule.line(k)), times[at] = schedule.time(d, line - schedule.line(k), k);
    }
    for (long at = 0; at < count; ++at) prefetch(d.d_sequences + (rows[at] * layer.steps + times[at]) * features, features);
    const bool is_by_gate = d.input_masks > 1;
    for (int gate = 0; gate < G; gate += gates.together) {
      const Matrix d_sums = own.chunks[chunk % 2].d_sums.from(first, gate * width);
      multiply(count, d_sums, weights.input[gate], gate && !is_by_gate ? in.product : ZEROS, in.product);
      for (long at = 0; at < count && (is_by_gate || gate + gates.together == G); ++at) {
        float* const d_input = d.d_sequences + (rows[at] * layer.steps + times[at]) * features;
        const float* const dropout = layer.input_dropout(d, rows[at], gate);
        if (is_by_gate && gate) add_scaled(d_input, in.product[at], dropout, features);
        else copy_scaled(d_input, in.product[at], dropout, features);
      }
    }
  }
};

// The job, as cpu/tasks.h describes one.
class Backward {
 public:
  Backward(const BackwardArguments& layer, long threads) : layer(layer), threads(threads), chains(layer, threads) {}

  void lay_out(Arena& arena) {
    const long features = layer.features, units = layer.units, width = layer.width();
    chains.lay_out(arena, layer);
    for (int at = 0; at < layer.direction_count; ++at) {
      const Gates gates = Gates::of(layer, layer.directions[at]);
      for (int gate = 0; gate < G; gate += gates.together) {
        weights[at].input[gate] = Packed::take(arena, layer.directions[at].d_sequences ? gates.columns : 0, features);
        weights[at].state[gate] = Packed::take(arena, gates.columns, units);
      }
    }
    for (long chain = 0; chain < chains.count; ++chain) {
      const BackwardDirection& d = direction_of(chain);
      const Gates gates = Gates::of(layer, d);
      const long rows = chains.schedules[chain].rows, lines = most(chunk_lines(layer), rows);
      Progress& own = progress[chain];
      own.chunk_ends = arena.take<long>(layer.steps + 1);
      for (int gate = 0; gate < G; gate += gates.together)
        own.d_weights[gate] = take_matrix(arena, d.d.kernel ? features + units + 2 : 0, gates.columns);
      own.d_states = take_matrix(arena, rows, STATES * width);
      for (Chunk& chunk : own.chunks) {
        chunk.d_sums = take_matrix(arena, lines, (G + Cell::LAST_PRODUCT_IS_APART) * width);
        chunk.inputs = take_matrix(arena, lines, most(1, d.input_masks) * (features + 1));
        chunk.states = take_matrix(arena, lines, (state_vector(d, G - 1) + 1) * (units + 1));
      }
    }
    Arena one;
    BackwardBuffers(one, layer);
    buffer_bytes = one.used, buffers = (long)arena.take<char>(threads * buffer_bytes);
  }

  void plan() {
    chains.plan(layer);
    for (long chain = 0; chain < chains.count; ++chain) {
      const Schedule& schedule = chains.schedules[chain];
      Progress& own = progress[chain];
      own.chunk_ends[own.chunk_count = 0] = schedule.longest();
      for (long k = schedule.longest(); k > 0; own.chunk_ends[++own.chunk_count] = k)
        for (const long end = schedule.line(k--); k > 0 && end - schedule.line(k - 1) <= chunk_lines(layer);) --k;
    }
    for (int at = 0; at < layer.direction_count; ++at)
      prefer_huge_pages(layer.directions[at].d_sequences, layer.rows * layer.steps * layer.features * 4);
  }

  long opening_tasks() const { return layer.direction_count * G; }
  long chain_count() const { return chains.count; }
  long closing_tasks() const { return layer.direction_count * G; }

  // One prepares the rows. Then phase n has the steps of chunk n - 1, and the products of the chunk before that.
  long phases(long chain) const { return progress[chain].chunk_count + 2; }

  long tasks(long chain, long phase) const {
    if (phase < 2) return own_tasks(chain, phase);
    const long lines = direction_of(chain).d_sequences ? progress[chain].lines_in(phase - 2, chains.schedules[chain]) : 0;
    return own_tasks(chain, phase) + weight_tasks(chain) + divide_up(lines, MOST_ROWS);
  }

  // Packs a gate's share of the weights.
  void open(long task) const {
    const Direction& d = layer.directions[task / G];
    const BackwardWeights& own = weights[task / G];
    const long units = layer.units, parts = Gates::of(layer, d).together, part = task % G % parts, gate = task % G - part;
    own.input[gate].fill(Matrix{d.kernel + gate * units, G * units}.transposed(), part, parts);
    own.state[gate].fill(Matrix{d.recurrent_kernel + gate * units, G * units}.transposed(), part, parts);
  }

  void run(long chain, long phase, long number, long worker) const {
    Arena arena = {buffers + worker * buffer_bytes};
    const int d = chains.direction(chain);
    const Schedule& schedule = chains.schedules[chain];
    const BackwardTask task = {layer, layer.directions[d], schedule, weights[d], progress[chain], {arena, layer}};
    const long product = number - own_tasks(chain, phase);
    if (product >= weight_tasks(chain)) task.pass_to_inputs(phase - 2, product - weight_tasks(chain));
    else if (product >= 0) task.add_to_weights(phase - 2, product);
    else if (phase == 0) task.prepare_rows();
    else if (phase == phases(chain) - 1) task.finish_rows();
    else task.recur(phase - 1, number, chains.shares);
  }

  // Hands over the gradients of a gate's weights.
  void close(long task) const {
    const BackwardDirection& d = layer.directions[task / G];
    const long features = layer.features, units = layer.units, gate = task % G, part = gate % Gates::of(layer, d).together;
    const auto hand_over = [&](float* to, long row) {
      clear(to, units);
      for (long chain = 0; chain < chains.count; ++chain)
        if (chains.direction(chain) == task / G && progress[chain].chunk_count)
          add_scaled(to, progress[chain].d_weights[gate - part][row] + part * units, nullptr, units);
    };
    if (!d.d.kernel) return;
    for (long k = 0; k < features; ++k) hand_over(d.d.kernel + (k * G + gate) * units, k);
    for (long k = 0; k < units; ++k) hand_over(d.d.recurrent_kernel + (k * G + gate) * units, features + 1 + k);
    if (d.d.bias) hand_over(d.d.bias + gate * units, features);
    if (d.d.recurrent_bias) hand_over(d.d.recurrent_bias + gate * units, features + (gate == G - 1) * (units + 1));
  }

 private:
  const BackwardArguments& layer;
  const long threads;
  Chains chains;
  BackwardWeights weights[2];
  Progress progress[MOST_CHAINS];
  long buffers, buffer_bytes;

  const BackwardDirection& direction_of(long chain) const { return layer.directions[chains.direction(chain)]; }

  // Those of a phase that aren't products of the chunk before.
  long own_tasks(long chain, long phase) const { return phase == 0 || phase == phases(chain) - 1 ? 1 : chains.shares; }

  long weight_tasks(long chain) const {
    const Gates gates = Gates::of(layer, direction_of(chain));
    return direction_of(chain).d.kernel ? G / gates.together * divide_up(gates.columns, TASK_COLUMNS) : 0;
  }
};

EXPORT bool backward(const long* words, const Pool* pool) { return run_layer<Backward, BackwardArguments>(words, *pool); }
EXPORT_TO_XLA(backward)
