// The cells: one unit's arithmetic for one step, forward and backward. gpu/ and cpu/ each supply the loop.
//
// A gate's product is its share of state 0 times the recurrent kernel. State 0 is also the output.
//
//   forward   adds the products to `sums`, which start as the projected inputs, and advances `state`
//   backward  takes `d_state` from after the step to before it, without the part that flows through the products
//
// The backward pass gets what is kept of the sums, the states before the step, and one `extra` value if the cell has one.
// Gates from EARLY_GATES on multiply `late_input` in place of the state, which takes a second product.

INLINE Activated activate(Value x) { return activations::ACTIVATION(x); }
INLINE Activated open_gate(Value x) { return activations::RECURRENT_ACTIVATION(x); }

// Where an activation's slope follows from its value, the forward pass keeps that in place of the sum, and the backward
// pass needs no exponential. FROM_KEPT and GATE_FROM_KEPT are then in `from_value`, and otherwise the activation itself.
INLINE Value activate_kept(Value& sum) { return KEEPS_VALUE ? sum = activate(sum).value : activate(sum).value; }
INLINE Value open_kept(Value& sum) { return GATE_KEEPS_VALUE ? sum = open_gate(sum).value : open_gate(sum).value; }
INLINE Activated activated(Value kept) { return FROM_KEPT(kept); }
INLINE Activated opened(Value kept) { return GATE_FROM_KEPT(kept); }

template <int GATE_COUNT, int STATE_COUNT>
struct Unit {
  static constexpr int GATES = GATE_COUNT, EARLY_GATES = GATES, STATES = STATE_COUNT;
  static constexpr bool HAS_EXTRA = false;
  // Whether the last gate's product has a bias, and a gradient other than that of its sum.
  static constexpr bool LAST_PRODUCT_IS_APART = false;

  Value sums[GATES], extra, state[STATES];
  Value d_sums[GATES], d_last_product, d_state[STATES];
};

struct simple : Unit<1, 1> {
  INLINE void forward(const Value* products) {
    sums[0] += products[0];
    state[0] = activate_kept(sums[0]);
  }

  INLINE void backward() {
    d_sums[0] = d_state[0] * activated(sums[0]).slope;
    d_state[0] = all(0.f);
  }
};

struct lstm : Unit<4, 2> {
  INLINE void forward(const Value* products) {
    UNROLL for (int gate = 0; gate < GATES; ++gate) sums[gate] += products[gate];
    state[1] = open_kept(sums[1]) * state[1] + open_kept(sums[0]) * activate_kept(sums[2]);
    state[0] = open_kept(sums[3]) * activate(state[1]).value;
  }

  INLINE void backward() {
    const Activated input = opened(sums[0]), forget = opened(sums[1]), output = opened(sums[3]);
    const Activated candidate = activated(sums[2]);
    const Activated carry = activate(forget.value * state[1] + input.value * candidate.value);
    const Value d_carry = d_state[1] + d_state[0] * output.value * carry.slope;
    d_sums[0] = d_carry * candidate.value * input.slope;
    d_sums[1] = d_carry * state[1] * forget.slope;
    d_sums[2] = d_carry * input.value * candidate.slope;
    d_sums[3] = d_state[0] * carry.value * output.slope;
    d_state[0] = all(0.f);
    d_state[1] = d_carry * forget.value;
  }
};

// What both forms of the GRU do once the candidate's sum is known. The gates are update, reset and candidate.
struct Blending : Unit<3, 1> {
  static constexpr bool HAS_EXTRA = true;

  INLINE void blend() {
    const Value update = open_kept(sums[0]);
    state[0] = update * state[0] + (1.f - update) * activate_kept(sums[2]);
  }

  INLINE void blend_backward() {
    const Activated update = opened(sums[0]), candidate = activated(sums[2]);
    d_sums[0] = d_state[0] * (state[0] - candidate.value) * update.slope;
    d_sums[2] = d_state[0] * (1.f - update.value) * candidate.slope;
    d_state[0] *= update.value;
  }
};

// reset_after=True. The extra value is the candidate's product, which the reset gate scales.
struct gru : Blending {
  static constexpr bool LAST_PRODUCT_IS_APART = true;

  INLINE void forward(const Value* products) {
    sums[0] += products[0], sums[1] += products[1], extra = products[2];
    sums[2] += open_kept(sums[1]) * extra;
    blend();
  }

  INLINE void backward() {
    const Activated reset = opened(sums[1]);
    blend_backward();
    d_sums[1] = d_sums[2] * extra * reset.slope;
    d_last_product = d_sums[2] * reset.value;
  }
};

// reset_after=False. The extra value is the late input: the state, scaled by the reset gate.
struct gru_reset_before : Blending {
  static constexpr int EARLY_GATES = 2;

  INLINE Value late_input(const Value* products) {
    return extra = open_gate(sums[1] + products[1]).value * state[0];
  }

  INLINE void forward(const Value* products) {
    sums[0] += products[0], sums[1] += products[1], sums[2] += products[2];
    open_kept(sums[1]);
    blend();
  }

  INLINE void backward() { blend_backward(); }

  INLINE void late_backward(Value d_late_input) {
    const Activated reset = opened(sums[1]);
    d_sums[1] = d_late_input * state[0] * reset.slope;
    d_state[0] += d_late_input * reset.value;
  }
};

using Cell = CELL;
constexpr int G = Cell::GATES, STATES = Cell::STATES;
