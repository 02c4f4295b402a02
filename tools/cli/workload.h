// What a command line asks to have compiled, and the arguments to call it with.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "ir/program.h"
#include "schedules/named/table.h"

namespace warpfold::cli {

/// For a run-time size that nothing sets. A prime, so that every split has a tail.
inline constexpr std::int64_t default_size = 67;

struct WorkloadOptions {
  std::string what;  ///< An operator's name, an ONNX file or an IR text file.
  std::string dtype;
  std::vector<std::string> shapes;
  std::vector<std::string> inputs;
  std::vector<std::string> settings;
  std::vector<std::string> state;  ///< Of an ONNX file: PAST=PRESENT, or SIZE=NUMBER.
  std::int64_t capacity = 0;
};

/// Whether the name ends in .onnx, in either case.
bool is_onnx(const WorkloadOptions& options);

/// On the CPU. Integers are 0 or 1.
Array random_array(const std::vector<std::int64_t>& shape, DType type, std::mt19937& random);

/// An operator for one target, with a value for each of its run-time sizes and scalars.
struct Instance {
  Operator op;
  std::vector<ir::ProgramParameter> parameters;
  std::vector<std::vector<std::int64_t>> input_shapes;
  std::map<std::string, double> values;
  std::map<std::string, Argument> scalars;

  /// Seeded random inputs on the CPU.
  std::vector<Array> generate_inputs() const;
  /// The arguments in order, less the outputs if there are none. They borrow the arrays.
  std::vector<Argument> arguments(const std::vector<Array>& inputs,
                                  const std::vector<Array>& outputs = {}) const;
};

class Workload {
 public:
  /// Reads the files that `options` names.
  explicit Workload(WorkloadOptions options);

  /// The arrays of -i, converted to --dtype.
  const std::vector<Array>& inputs() const { return inputs_; }
  /// For compiling alone, so run-time sizes and scalars need no values.
  Operator make(const Target& target) const;
  Instance instantiate(const Target& target) const;

 private:
  Operator make(const Target& target, by_name::Settings& settings) const;
  void bind_given_shapes(const Instance& instance, ir::ExprMap<Expr>& sizes) const;

  WorkloadOptions options_;
  by_name::MakeOperator named_;
  std::string ir_text_;
  std::vector<Array> inputs_;
  std::vector<Shape> shapes_;
  DType type_;
};

struct IrFile {
  std::string text;
  ir::Program program;
};

/// Its errors name the file.
IrFile read_ir_file(const std::string& path);

}  // namespace warpfold::cli
