// Runs every form of instruction on the emulator and on a real chip, and compares the bits.
#include "tests/codegen/emulator/ptx/forms.h"

#include <fmt/core.h>

#include <cmath>
#include <cstring>
#include <fstream>
#include <set>
#include <span>

#include "codegen/external_tool.h"
#include "codegen/nvidia/toolkit.h"
#include "runtime/driver.h"
#include "tests/codegen/emulator/ptx/operands.h"
#include "tests/codegen/emulator/ptx/run_ptx.h"

namespace warpfold::ptx_test {
namespace {

using u64 = std::uint64_t;

constexpr int threads = 128;
constexpr int forms_per_kernel = 128;
constexpr int outputs_per_pool = 4;

struct Register {
  std::string name;
  const Pool* pool = nullptr;
  std::size_t row = 0;  ///< Of the operand table.
};

/// The operands that a form names, or with the prefix "r" its results.
std::vector<Register> registers_in(const std::string& text, const std::string& prefix) {
  std::set<std::string> names;
  for (std::size_t at = text.find('%'); at != std::string::npos; at = text.find('%', at + 1)) {
    names.insert(text.substr(at, text.find_first_of(" ,;|}]", at) - at));
  }
  std::vector<Register> found;
  for (const std::string& name : names) {
    const bool numbered = std::isdigit(name.back()) != 0;
    const std::string stem = name.substr(1, name.size() - (numbered ? 2 : 1));
    for (std::size_t i = 0; i < pools().size(); ++i) {
      if (stem != prefix + pools()[i].letters) continue;
      found.push_back(
          {name, &pools()[i], i * operands_per_pool + (numbered ? name.back() - '0' : 0)});
    }
  }
  return found;
}

/// Each result of each of its forms fills one row of its output.
struct Batch {
  std::span<const Form> forms;
  std::string ptx;
  std::int64_t rows = 0;
};

std::string prologue() {
  std::string text = fmt::format(R"(.version 8.2
.target sm_90
.address_size 64
.visible .entry forms(.param .u64 operands, .param .u64 results, .param .u64 scratch) {{
  .shared .align 512 .b8 tile[{}];
  .reg .pred %t;
  .reg .b32 %u, %v, %half;
  .reg .b64 %x, %in, %out, %global, %shared;
  ld.param.u64 %in, [operands]; ld.param.u64 %out, [results]; ld.param.u64 %global, [scratch];
  mov.u32 %u, %tid.x; mov.u64 %shared, tile; mad.wide.u32 %shared, %u, 16, %shared;
  and.b32 %v, %u, 16; shl.b32 %half, 0xffff, %v;
  mov.u32 %v, %ctaid.x; mad.lo.u32 %u, %v, {}, %u;
  mad.wide.u32 %in, %u, 8, %in; mad.wide.u32 %out, %u, 8, %out;
  mad.wide.u32 %global, %u, 16, %global;
)",
                                 16 * threads, threads);
  int row = 0;
  for (const Pool& pool : pools()) {
    const std::string type = pool.bits == 1 ? "pred" : fmt::format("b{}", pool.bits);
    text += fmt::format("  .reg .{0} %{1}<{2}>, %r{1}, %r{1}<{3}>;\n", type, pool.letters,
                        operands_per_pool, outputs_per_pool);
    for (int i = 0; i < operands_per_pool; ++i) {
      text += fmt::format(
          fmt::runtime(pool.bits == 1
                           ? "  ld.global.b32 %u, [%in+{3}]; setp.ne.b32 %{1}{2}, %u, 0;\n"
                           : "  ld.global.{0} %{1}{2}, [%in+{3}];\n"),
          type, pool.letters, i, 8 * case_count * row++);
    }
  }
  return text;
}

std::vector<Batch> make_batches(std::span<const Form> forms) {
  std::vector<Batch> batches;
  for (std::size_t first = 0; first < forms.size(); first += forms_per_kernel) {
    Batch batch{forms.subspan(first, std::min<std::size_t>(forms_per_kernel, forms.size() - first)),
                prologue()};
    for (const Form& form : batch.forms) {
      batch.ptx += "  " + form.text + (form.text.ends_with("; }") ? "\n" : ";\n");
      for (const Register& result : registers_in(form.text, "r")) {
        const int bits = result.pool->bits;
        batch.ptx += fmt::format(fmt::runtime(bits == 1    ? "    selp.b64 %x, 1, 0, {1};"
                                              : bits == 64 ? "    mov.b64 %x, {1};"
                                                           : "    cvt.u64.u{0} %x, {1};"),
                                 bits, result.name);
        batch.ptx += fmt::format(" st.global.b64 [%out+{}], %x;\n", 8 * case_count * batch.rows++);
      }
    }
    batch.ptx += "}\n";
    batches.push_back(std::move(batch));
  }
  return batches;
}

class Forms : public testing::Test {
 protected:
  const std::vector<Form> forms = all_forms();
  const std::vector<Batch> batches = make_batches(forms);
  std::vector<u64> operands = operand_table();

  Array operand_array() {
    return Array::view(operands.data(), {std::ssize(operands)}, warpfold::u64);
  }

  Array on_emulator(const Batch& batch) {
    const Array results({batch.rows * case_count}, warpfold::u64);
    const Array scratch({2 * case_count}, warpfold::u64);
    run_quickly(batch.ptx, case_count / threads, threads, {operand_array(), results, scratch});
    return results;
  }

  Array on_device(const Batch& batch, Device device) {
    const Array arrays[] = {operand_array().to(device),
                            Array({batch.rows * case_count}, warpfold::u64, device),
                            Array({2 * case_count}, warpfold::u64, device)};
    std::vector<std::int64_t> arguments;
    for (const Array& array : arrays)
      arguments.push_back(reinterpret_cast<std::int64_t>(array.data()));
    const runtime::Code code{.launches = {{.symbol = "forms", .threads = threads}},
                             .binary = batch.ptx};
    const auto module = runtime::context_of(device).load(code);
    module->launch(
        {runtime::Plan{.name = "forms"}, code, nullptr, 0, case_count / threads, arguments, {}});
    synchronize(device);
    return arrays[1].to({});
  }

  /// PTX does not say which NaN an instruction gives.
  static bool agree(const Form& form, const Pool& pool, u64 ours, u64 chips) {
    if (pool.exponent_bits == 0) return false;
    for (int i = 0; i < pool.count; ++i) {
      const double a = pool.value_of(ours >> i * pool.element_bits());
      const double b = pool.value_of(chips >> i * pool.element_bits());
      const double tolerance = form.absolute + form.relative * std::abs(a);
      const bool same =
          std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
      if (!same && !(tolerance > 0 && std::isfinite(a) && std::abs(a - b) <= tolerance))
        return false;
    }
    return true;
  }

  /// One line for each result that differs, with its first cases.
  std::string differences(const Batch& batch, const u64* ours, const u64* chips) const {
    std::string text;
    for (const Form& form : batch.forms) {
      for (const Register& result : registers_in(form.text, "r")) {
        std::string examples;
        int count = 0;
        for (int i = 0; i < case_count; ++i, ++ours, ++chips) {
          if (*ours == *chips || agree(form, *result.pool, *ours, *chips) || ++count > 3) continue;
          examples += " [";
          for (const Register& source : registers_in(form.text, "")) {
            examples += fmt::format("{}={:x} ", source.name, operands[source.row * case_count + i]);
          }
          examples += fmt::format("emulator {:x}, chip {:x}]", *ours, *chips);
        }
        if (count > 0)
          text +=
              fmt::format("{}: {} differs {} times{}\n", form.text, result.name, count, examples);
      }
    }
    return text;
  }
};

TEST_F(Forms, AreValidPtx) {
  EXPECT_GT(forms.size(), 1000U);
  const codegen::ToolFolder folder;
  for (const Batch& batch : batches) {
    EXPECT_NO_THROW(
        folder.run({codegen::nvidia::find_toolkit().ptxas, "--gpu-name=sm_90", "--opt-level=0",
                    folder.write("forms.ptx", batch.ptx), "-o", folder.path("cubin")}));
  }
}

TEST_F(Forms, AllRun) {
  for (const Batch& batch : batches) EXPECT_NO_THROW(on_emulator(batch));
}

/// WARPFOLD_PTX_RESULTS names a file for the chip's raw results.
TEST_F(Forms, GiveWhatTheDeviceGives) {
  const char* const path = std::getenv("WARPFOLD_PTX_RESULTS");
  DeviceInfo device;
  try {
    device = devices(Device::Kind::cuda)[0];
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  if (std::stoi(device.arch.substr(3)) < 90) GTEST_SKIP() << "the forms need sm_90 or later";
  std::ofstream file(path ? path : "/dev/null", std::ios::binary);
  for (const Batch& batch : batches) {
    const Array chips = on_device(batch, device.device);
    file.write(chips.data<char>(), chips.size() * 8);
    const std::string text = differences(batch, on_emulator(batch).data<u64>(), chips.data<u64>());
    EXPECT_TRUE(text.empty()) << text;
  }
}

}  // namespace
}  // namespace warpfold::ptx_test
