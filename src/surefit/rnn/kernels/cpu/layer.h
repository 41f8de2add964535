// What the forward and the backward pass share: their arguments, and the order in which they take rows and steps.
//
// Shapes: B rows, T steps, F features, H units, G gates. Arrays are dense float32, in time order in either direction.
// Every field of an argument is one 8-byte word; cpu_plan.py passes them in this order.

struct Operands {
  float* kernel;            // [F, G * H]
  float* bias;              // [G * H], or null
  float* recurrent_kernel;  // [H, G * H]
  float* recurrent_bias;    // [G * H], where the last product is apart, or null
  float* input_dropout;     // [B, 1 or G, F], or null
  float* state_dropout;     // [B, G, H], or null
  float* initial[STATES];   // [B, H]
};

struct Direction : Operands {
  long go_backwards, input_masks;
  float* saved;  // a SavedLine for each line, or null for inference
};

struct Layer {
  long most_threads, rows, steps, features, units, direction_count;
  float* sequences;     // [B, T, F]
  unsigned char* mask;  // [B, T]: zero where the state passes through a step unchanged, or null

  // H, padded to whole vectors. What lies in the padding never reaches a real unit.
  INLINE long width() const { return round_up(units, LANES); }
  INLINE float* input(long row, long time) const { return sequences + (row * steps + time) * features; }
  INLINE bool counts(long row, long time) const { return !mask || mask[row * steps + time]; }

  INLINE float* input_dropout(const Direction& d, long row, int gate) const {
    return d.input_dropout ? d.input_dropout + (row * d.input_masks + gate % d.input_masks) * features : nullptr;
  }

  INLINE float* state_dropout(const Direction& d, long row, int gate) const {
    return d.state_dropout ? d.state_dropout + (row * G + gate) * units : nullptr;
  }
};

// Where a line's saved vectors lie, in multiples of the width. cells.h says what they are.
struct SavedLine {
  static constexpr int SUMS = 0, BEFORE = G, EXTRA = G + STATES, VECTORS = EXTRA + Cell::HAS_EXTRA;
};

constexpr bool HAS_LATE_GATE = Cell::EARLY_GATES < G;
constexpr long MOST_ROWS = BLOCK_ROWS;  // that one thread takes through the steps together

struct Span {
  long first, end;
};

// Which steps are computed, and in what order. Masked ones are left out, so a row's step k is its k-th that counts.
//
// Rows are ranked by length, longest first, so those that have a step k are the first few. A line is one step of one
// row; lines are numbered by step and then by rank.
class Schedule {
 public:
  void lay_out(Arena& arena, const Layer& given) {
    layer = &given;
    order = arena.take<int>(given.rows), lengths = arena.take<int>(given.rows);
    times = given.mask ? arena.take<int>(given.rows * given.steps) : nullptr;
    first_lines = arena.take<long>(given.steps + 1), longer = arena.take<int>(given.steps + 1);
  }

  void plan() {
    const long rows = layer->rows, steps = layer->steps;
    for (long k = 0; k <= steps; ++k) longer[k] = 0;
    for (long row = 0; row < rows; ++row) {
      long length = times ? 0 : steps;
      for (long time = 0; times && time < steps; ++time)
        if (layer->counts(row, time) || !is_finite(layer->input(row, time))) times[row * steps + length++] = time;
      ++longer[lengths[row] = length];
    }
    for (long k = steps, above = 0; k >= 0; --k) above += longer[k], longer[k] = above - longer[k];
    first_lines[0] = 0;
    for (long k = 0; k < steps; ++k) first_lines[k + 1] = first_lines[k] + longer[k];
    for (long row = 0; row < rows; ++row) order[longer[lengths[row]]++] = row;
  }

  INLINE long row(long rank) const { return order[rank]; }
  INLINE long length(long rank) const { return lengths[order[rank]]; }
  INLINE long line(long k, long rank = 0) const { return first_lines[k] + rank; }
  INLINE long longest() const { return layer->rows ? length(0) : 0; }

  // How many of `ranks` have a step k.
  INLINE long active(Span ranks, long k) const { return most(0, least(ranks.end, line(k + 1) - line(k)) - ranks.first); }

  // Of a row's step k. After its last, it is the time just past the end of the walk.
  INLINE long time(const Direction& d, long rank, long k) const {
    const long count = length(rank), at = d.go_backwards ? count - 1 - k : k;
    return k == count ? (d.go_backwards ? -1 : layer->steps) : times ? times[row(rank) * layer->steps + at] : at;
  }

  // The times whose output is the state after step k: its own, and the masked ones up to the next. k may be -1.
  INLINE Span shown(const Direction& d, long rank, long k) const {
    const long own = k >= 0 ? time(d, rank, k) : d.go_backwards ? layer->steps - 1 : 0, next = time(d, rank, k + 1);
    return d.go_backwards ? Span{next + 1, own + 1} : Span{own, next};
  }

  // One of `parts` stretches of ranks that have about equally many lines within `steps`.
  Span share(long part, long parts, Span steps) const {
    return {edge(part, parts, steps), part + 1 == parts ? layer->rows : edge(part + 1, parts, steps)};
  }

 private:
  const Layer* layer;
  int *order, *lengths, *times, *longer;
  long* first_lines;

  // Keras computes a masked step and drops it, which lets a NaN or an infinity there into the gradients.
  bool is_finite(const float* input) const {
    constexpr unsigned EXPONENT = 0x7f800000;
    Bits found = {};
    long at = 0;
    for (; at + LANES <= layer->features; at += LANES) found |= (Bits)(((Bits)load(input + at) & EXPONENT) == EXPONENT);
    for (; at < layer->features; ++at) found[0] |= !__builtin_isfinite(input[at]);
    for (int lane = 1; lane < LANES; ++lane) found[0] |= found[lane];
    return !found[0];
  }

  long edge(long part, long parts, Span steps) const {
    const long wanted = (line(steps.end) - line(steps.first)) * part / parts;
    long rank = 0;
    for (long lines = 0; lines < wanted; ++rank) lines += least(length(rank), steps.end) - steps.first;
    return rank;
  }
};

// Into how many shares each direction's rows are cut. Few and large ones use each weight most often.
INLINE long shares_of(const Layer& layer, long threads) {
  const long for_each_thread = threads % layer.direction_count ? threads : threads / layer.direction_count;
  return most(1, least(for_each_thread, divide_up(layer.rows, 2)));
}

// Calls `function` with stretches of `ranks` that have at most MOST_ROWS.
template <typename Function>
INLINE void in_tiles(Span ranks, Function function) {
  const long count = ranks.end - ranks.first, tiles = divide_up(count, MOST_ROWS);
  for (long tile = 0; tile < tiles; ++tile)
    function(Span{ranks.first + count * tile / tiles, ranks.first + count * (tile + 1) / tiles});
}

template <typename Job, typename Arguments>
bool run_layer(const long* words, const Pool& pool) {
  const Arguments& layer = *(const Arguments*)words;
  // A thread gets 20 microseconds of work at least: waking it takes about as long.
  const long a_line = G * layer.width() * (layer.features + layer.units + 32);
  const long worth_waking = layer.rows * layer.steps * layer.direction_count / divide_up(1000000, a_line);
  return run_job<Job>(layer, pool, most(1, least(least(pool.threads, layer.most_threads), worth_waking)));
}
