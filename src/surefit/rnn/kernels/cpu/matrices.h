// Matrix products. Each element is summed in an order that depends on the depth alone, so a row's result depends
// neither on the rows beside it nor on how they are dealt out to threads.

constexpr int TILE_ROWS = 6, TILE_VECTORS = VECTOR_REGISTERS / 8;  // the sums fill three quarters of the registers
constexpr int PANEL = TILE_VECTORS * LANES;
constexpr long BLOCK_DEPTH = 8192 / PANEL;  // so much of a panel stays in the nearest caches while the tiles pass
constexpr long BLOCK_ROWS = 8 * TILE_ROWS;
constexpr long LARGE = 1 << 17;  // so many floats don't stay in a core's own caches

struct Matrix {
  float* data;
  long stride, step = 1;  // between rows, and between a row's elements

  INLINE float* operator[](long row) const { return data + row * stride; }
  INLINE Matrix from(long row, long column = 0) const { return {(*this)[row] + column * step, stride, step}; }
  INLINE Matrix transposed() const { return {data, step, stride}; }

  INLINE void next_row() {
    data += stride;
    asm("" : "+r"(data));  // or the compiler works out every row's address ahead, and has no registers for them
  }
};

// An odd number of cache lines a row, so that a column doesn't fall into one set of the cache.
INLINE Matrix take_matrix(Arena& arena, long rows, long columns) {
  const long stride = round_up(columns, 16) | 16;
  return {arena.take(rows * stride), stride};
}

INLINE void copy(float* to, const float* from, long count) { __builtin_memcpy(to, from, count * sizeof(float)); }
INLINE void clear(float* to, long count) { __builtin_memset(to, 0, count * sizeof(float)); }

INLINE void prefetch(const float* from, long count) {
  for (long at = 0; at < count; at += 16) __builtin_prefetch(from + at, 0, 2);
}

// `from` times `factors`, which may be null for ones.
INLINE void copy_scaled(float* to, const float* from, const float* factors, long count) {
  long at = 0;
  for (; at + LANES <= count; at += LANES) store(to + at, factors ? load(from + at) * load(factors + at) : load(from + at));
  for (; at < count; ++at) to[at] = factors ? from[at] * factors[at] : from[at];
}

INLINE void add_scaled(float* to, const float* from, const float* factors, long count) {
  long at = 0;
  for (; at + LANES <= count; at += LANES)
    store(to + at, load(to + at) + (factors ? load(from + at) * load(factors + at) : load(from + at)));
  for (; at < count; ++at) to[at] += factors ? from[at] * factors[at] : from[at];
}

// The right side of a product, as [panels, depth, PANEL] with zeros up to a whole vector.
struct Packed {
  float* data;
  long depth, width;

  static Packed take(Arena& arena, long depth, long width) {
    return {arena.take(depth * round_up(width, PANEL)), depth, width};
  }

  // Fills one of `parts` stretches of the depth.
  void fill(Matrix source, long part = 0, long parts = 1) const {
    const long begin = depth * part / parts, end = depth * (part + 1) / parts;
    for (long first = 0; first < width; first += PANEL) {
      const long columns = least(PANEL, width - first), whole = source.step == 1 ? columns / LANES * LANES : 0;
      float* to = data + first * depth + begin * PANEL;
      for (long k = begin; k < end; ++k, to += PANEL) {
        const float* const from = source.from(k, first).data;
        for (long at = 0; at < whole; at += LANES) store(to + at, load(from + at));
        for (long at = whole; at < round_up(columns, LANES); ++at) to[at] = at < columns ? from[at * source.step] : 0.f;
      }
    }
  }
};

constexpr Matrix ZEROS = {nullptr, 0, 0};

// Memory that will be needed after some products. They fetch a little of it before each tile, while its time is free.
struct Upcoming {
  const float *next = nullptr, *end = nullptr;

  INLINE void fetch(long depth) {
    for (long lines = divide_up(depth, 6); lines && next < end; --lines, next += 16) __builtin_prefetch(next, 0, 2);
  }
};

// Fetches the next panel while the tiles pass over this one. Otherwise its first tile would wait for a far cache.
template <bool IS_NEEDED>
struct NextPanel {
  const float* next;
  long pace;

  INLINE void fetch() {
    if (IS_NEEDED) __builtin_prefetch(next, 0, 2), next += pace;
  }
};

// Multiplies the first rows, and moves each of the three matrices on to the row after them.
template <int ROWS, int VECTORS, typename Next>
INLINE void multiply_tile(long depth, Matrix& left, const float* right, Matrix& start, Matrix& result, Next& next) {
  Value sums[ROWS][VECTORS] = {};
  const float* column = left.data;
  Matrix ahead = result;
  UNROLL for (int row = 0; row < ROWS; ++row, ahead.next_row()) __builtin_prefetch(ahead.data, 1);
#pragma GCC unroll 2
  for (long k = depth; k > 0; --k, column += left.step, right += PANEL) {
    next.fetch();
    Value line[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v) line[v] = load(right + v * LANES);
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const Value factor = all(column[row * left.stride]);
      UNROLL for (int v = 0; v < VECTORS; ++v) sums[row][v] += factor * line[v];
    }
  }
  left.data += ROWS * left.stride;
  UNROLL for (int row = 0; row < ROWS; ++row, result.next_row(), start.next_row())
    UNROLL for (int v = 0; v < VECTORS; ++v)
      store(result.data + v * LANES, start.data ? load(start.data + v * LANES) + sums[row][v] : sums[row][v]);
}

// Some rows of a product, as tiles of nearly equal height: a low one has too few sums to keep the multipliers busy.
struct Block {
  int tiles, higher;  // how many there are, and how many of them have one row more
  Matrix left, start, result;
  const Packed& right;
  Upcoming& upcoming;

  // For the panels that begin at the columns from `first` to before `end`.
  template <int HEIGHT, int VECTORS, bool IS_LARGE = false>
  __attribute__((noinline)) void multiply_panels(long first, long end) const {
    Upcoming own = upcoming;
    const long pace = IS_LARGE ? divide_up(PANEL, tiles) : 0;
    for (; first < end; first += PANEL)
      for (long k = 0; k < right.depth; k += BLOCK_DEPTH) {
        const float* const panel = right.data + first * right.depth + k * PANEL;
        const long depth = least(BLOCK_DEPTH, right.depth - k);
        Matrix factors = left.from(0, k), to = result.from(0, first), from = k ? to : start.from(0, first);
        NextPanel<IS_LARGE> next = {panel + depth * PANEL, pace};
        int tile = 0;
        if constexpr (TILE_ROWS / 2 <= HEIGHT && HEIGHT < TILE_ROWS)  // a lower tile is the only one
          for (; tile < higher; ++tile) {
            own.fetch(depth);
            multiply_tile<HEIGHT + 1, VECTORS>(depth, factors, panel, from, to, next);
          }
        for (; tile < tiles; ++tile) {
          own.fetch(depth);
          multiply_tile<HEIGHT, VECTORS>(depth, factors, panel, from, to, next);
        }
      }
    upcoming = own;
  }

  template <int HEIGHT = TILE_ROWS, int VECTORS = TILE_VECTORS>
  INLINE void multiply(long height, long vectors, long first, long end) const {
    if constexpr (HEIGHT > 1)
      if (height < HEIGHT) return multiply<HEIGHT - 1, VECTORS>(height, vectors, first, end);
    if constexpr (VECTORS > 1)
      if (vectors < VECTORS) return multiply<HEIGHT, VECTORS - 1>(height, vectors, first, end);
    if constexpr (VECTORS == TILE_VECTORS && HEIGHT >= TILE_ROWS - 1)  // each further form takes time to compile
      if (right.depth * right.width >= LARGE) return multiply_panels<HEIGHT, VECTORS, true>(first, end);
    multiply_panels<HEIGHT, VECTORS>(first, end);
  }
};

// result = start + left * right. The rows of `start` and `result` are padded to whole vectors.
void multiply(long rows, Matrix left, const Packed& right, Matrix start, Matrix result, Upcoming* upcoming = nullptr) {
  Upcoming none;
  Upcoming& to_fetch = upcoming ? *upcoming : none;
  const long vectors = divide_up(right.width, LANES), whole = vectors / TILE_VECTORS * PANEL;
  for (long row = 0; row < rows; row += BLOCK_ROWS) {
    const int count = least(BLOCK_ROWS, rows - row), tiles = divide_up(count, TILE_ROWS);
    const Block block = {tiles, count % tiles, left.from(row), start.from(row), result.from(row), right, to_fetch};
    block.multiply(count / tiles, TILE_VECTORS, 0, whole);
    if (whole < right.width) block.multiply(count / tiles, vectors % TILE_VECTORS, whole, right.width);
  }
}
