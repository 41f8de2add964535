// The activations, under Keras's names. A Value is one float on a GPU, and a vector of them on a CPU.

// An activation's value and slope at one point. The compiler drops a slope that isn't used.
struct Activated {
  Value value, slope;
};

namespace from_value {

INLINE Activated tanh(Value y) { return {y, (1.f - y) * (1.f + y)}; }
INLINE Activated sigmoid(Value y) { return {y, y * (1.f - y)}; }

}  // namespace from_value

// The comparisons are written so that a NaN comes through, and a kink has the slope that the frameworks give it.
namespace activations {

#define ACTIVATION_OF_X(name) INLINE Activated name(Value x)

ACTIVATION_OF_X(linear) { return {x, all(1.f)}; }
ACTIVATION_OF_X(relu) { return {x < 0.f ? all(0.f) : x, x > 0.f ? all(1.f) : all(0.f)}; }
ACTIVATION_OF_X(relu6) { return {x > 6.f ? all(6.f) : relu(x).value, x < 6.f ? relu(x).slope : all(0.f)}; }
ACTIVATION_OF_X(elu) { return {x > 0.f ? x : expm1f(x), x > 0.f ? all(1.f) : expf(x)}; }

ACTIVATION_OF_X(leaky_relu) {
  return {x < 0.f ? .2f * x : x, (ZERO_IS_POSITIVE ? x >= 0.f : x > 0.f) ? all(1.f) : all(.2f)};
}

ACTIVATION_OF_X(selu) {
  const Value scale = x > 0.f ? all(1.05070098f) : all(1.05070098f * 1.67326324f);
  return {scale * elu(x).value, scale * elu(x).slope};
}

ACTIVATION_OF_X(tanh) { return from_value::tanh(tanhf(x)); }
ACTIVATION_OF_X(sigmoid) { return from_value::sigmoid(quick_inverse(1.f + quick_exp(-x))); }
ACTIVATION_OF_X(hard_sigmoid) { return {relu6(x + 3.f).value * (1.f / 6.f), relu6(x + 3.f).slope * (1.f / 6.f)}; }
ACTIVATION_OF_X(softplus) { return {relu(x).value + log1pf(expf(-fabsf(x))), sigmoid(x).value}; }

ACTIVATION_OF_X(softsign) {
  const Value inverse = quick_inverse(1.f + fabsf(x));
  return {x * inverse, inverse * inverse};
}

ACTIVATION_OF_X(silu) {
  const Activated gate = sigmoid(x);
  return {x * gate.value, gate.value + x * gate.slope};
}

ACTIVATION_OF_X(gelu) {
  const Value below = .5f + .5f * erff(x * .70710678f), density = .39894228f * expf(-.5f * x * x);
  return {x * below, below + x * density};
}

}  // namespace activations
