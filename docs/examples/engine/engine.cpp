// engine [cpu | cuda | rocm] [INDEX]: runs each exported kernel once, and prints every tensor.
// On a GPU the five calls are one graph.
#include <warpfold/dlpack.h>

#include <cmath>
#include <iostream>
#include <map>

#include "graph.h"
#include "kernels.h"

using namespace warpfold;

namespace {

// An engine has tensors of its own. These are the runtime's arrays, seen as DLTensors.
class Tensors {
 public:
  explicit Tensors(Device device) : device_(device) {}
  ~Tensors() {
    for (DLManagedTensor* view : views_) view->deleter(view);
  }

  const DLTensor* output(const std::string& name, std::vector<std::int64_t> shape, DType type) {
    arrays_[name] = Array(std::move(shape), type, device_);
    return &views_.emplace_back(to_dlpack(arrays_[name]))->dl_tensor;
  }
  // Made-up values, within `spread` of `middle`.
  const DLTensor* input(const std::string& name, const std::vector<std::int64_t>& shape,
                        DType type = f32, double spread = 2, double middle = 0) {
    const DLTensor* view = output(name, shape, type);
    std::vector<double> values(arrays_[name].size());
    for (double& value : values) value = middle + spread * std::sin(std::pow(++drawn_, 2));
    arrays_[name].copy_from(Array::from_values(shape, type, values));
    return view;
  }
  void print() const {
    std::cout.precision(10);
    for (const auto& [name, array] : arrays_) {
      std::cout << name;
      for (const double value : array.values()) std::cout << ' ' << value;
      std::cout << '\n';
    }
  }

 private:
  Device device_;
  std::map<std::string, Array> arrays_;
  std::vector<DLManagedTensor*> views_;
  int drawn_ = 0;
};

void check(WarpfoldStatus status) {
  if (status != WARPFOLD_OK) throw std::runtime_error(kernels_error());
}

void run(Device device) {
  const std::int64_t n = 37;
  Tensors all(device);
  const DLTensor* q = all.input("q", {1, 2, n, 16});
  const DLTensor* k = all.input("k", {1, 1, n, 16});
  const DLTensor* v = all.input("v", {1, 1, n, 16});
  const DLTensor* attended = all.output("attended", {1, 2, n, 16}, f32);
  const DLTensor* scores = all.input("scores", {n, 64});
  const DLTensor* lengths = all.input("lengths", {n}, i32, 32, 32);
  const DLTensor* probabilities = all.output("probabilities", {n, 64}, f32);
  const DLTensor* logits = all.input("logits", {n, 16});
  const DLTensor* gates = all.output("gates", {n, 2}, f32);
  const DLTensor* experts = all.output("experts", {n, 2}, i64);
  const DLTensor* vector = all.input("vector", {128});
  const DLTensor* weights = all.input("weights", {n, 16}, i32, 2e9);
  const DLTensor* scales = all.input("scales", {n, 4});
  const DLTensor* product = all.output("product", {n}, f32);
  const DLTensor* x = all.input("x", {n, 128});
  const DLTensor* residual = all.input("residual", {n, 128});
  const DLTensor* gain = all.input("gain", {128});
  const DLTensor* normed = all.output("normed", {n, 128}, f32);
  const DLTensor* sum = all.output("sum", {n, 128}, f32);

  // Once the code is loaded, a call only launches. None of these kernels needs a workspace.
  check(kernels_load(q->device));
  const Stream stream(device);
  const WarpfoldRunOptions options{.stream = stream.handle()};
  const auto step = [&] {
    check(kernels_attention(q, k, v, attended, &options));
    check(kernels_softmax(scores, lengths, 0.5, probabilities, &options));
    check(kernels_gate(logits, gates, experts, &options));
    check(kernels_matvec(vector, weights, scales, product, &options));
    check(kernels_norm(x, residual, gain, normed, sum, &options));
  };
  if (device.kind == Device::Kind::cpu) {
    step();
  } else {
    run_as_graph(stream, step);
  }
  all.print();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, Device::Kind> kinds{
      {"cpu", Device::Kind::cpu}, {"cuda", Device::Kind::cuda}, {"rocm", Device::Kind::rocm}};
  run({kinds.at(argc > 1 ? argv[1] : "cpu"), argc > 2 ? std::stoi(argv[2]) : 0});
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
