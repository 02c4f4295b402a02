// Damaged and hostile text gets an error with a line number, quickly and in bounded memory.
#include <random>

#include "codegen/emulator/machine.h"
#include "tests/codegen/emulator/ptx/forms.h"
#include "tests/codegen/emulator/ptx/ptx_kernel.h"
#include "tests/support/full_run.h"

namespace warpfold::ptx_test {
namespace {

namespace emulator = codegen::emulator;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

const std::string sample = kernel_text(R"(
  .shared .align 16 .b8 tile[512]; .local .align 8 .b8 depot[16];
  .loc 1 3 0
  mov.u32 %r1, tile; mad.lo.s32 %r2, %t, 4, %r1; st.shared.f32 [%r2], 0f3F800000; bar.sync 0;
  .loc 1 9 2, function_name $name, inlined_at 1 3 0
  mov.u32 %r3, 0; and.b32 %r4, %t, 1;
$table: .branchtargets $loop, $done;
  brx.idx %r4, $table;
$loop:
  .pragma "nounroll";
  { .reg .pred p; .param .b32 in; .param .b32 out; /* a call */
    st.param.b32 [in+0], %r3; call.uni (out), next, (in); ld.param.b32 %r3, [out];
    st.local.v2.u32 [depot+8], {%r3, %t}; setp.lt.s32 p, %r3, 5; @p bra $loop; }
$done:
  shfl.sync.bfly.b32 %r0|%p1, %r3, 1, 31, -1; cvt.rn.f16.s32 %h0, %r0; // to a half
  ld.const.u32 %r5, [table+4]; atom.global.add.u32 %r6, [%own], %r5; ret;)",
                                       R"(
.const .align 4 .u32 table[2][2] = {{1, 2}, {3, 0x4}};
.global .u64 pointer = generic(table)+4;
.file 1 "sample.cu"
.section .debug_str { $name: .b8 102, 0 }
.func (.param .b32 result) next(.param .b32 x) {
  .reg .b32 r; ld.param.b32 r, [x]; add.s32 r, r, 1; st.param.b32 [result], r; ret; })");

/// Runs every kernel with all its pointers to one buffer. Returns whether all were free of faults.
bool run_all(const std::string& text, std::vector<std::uint32_t>& y) {
  const auto image = emulator::load_ptx(text);
  emulator::Run run{.thorough = true, .loop_limit = 5000};
  for (std::size_t i = 0; i < image->entries().size(); ++i) {
    emulator::Region region =
        emulator::flat_region("y", emulator::Region::Role::output, y.data(), std::ssize(y), 4);
    region.holds_input = true;
    const auto address = std::bit_cast<std::array<std::byte, 8>>(region.address);
    execute(*image,
            {.entry = i, .block = {40, 1, 1}, .arguments = {address.begin(), address.end()}},
            {{&region}}, run);
  }
  return run.log.faults().empty();
}

bool run_all(const std::string& text) {
  std::vector<std::uint32_t> y(40);
  return run_all(text, y);
}

std::string repeated(const std::string& text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i)
    result += filled(filled(text, "#", std::to_string(i)), "^", std::to_string(i + 1));
  return result;
}

void expect_refusal(const std::string& body, const std::string& before, const std::string& reason) {
  EXPECT_THAT([&] { run_all(kernel_text(body, before)); },
              ThrowsMessage<InputError>(AllOf(HasSubstr("PTX line "), HasSubstr(reason))));
}

TEST(PtxParser, LineEndingsAByteOrderMarkAndAFinalNulChangeNothing) {
  for (const std::string& text : {sample, "\xef\xbb\xbf" + filled(sample, "\n", "\r\n") + '\0'}) {
    std::vector<std::uint32_t> y(40);
    EXPECT_TRUE(run_all(text, y));
    EXPECT_THAT(y, testing::Each(2));
  }
}

TEST(PtxParser, AKernelThatIsCutAnywhereIsRefused) {
  for (std::size_t size = sample.find(".entry"); size < sample.rfind('}'); ++size) {
    EXPECT_THROW(emulator::load_ptx(sample.substr(0, size)), InputError) << size;
  }
  EXPECT_THAT([] { emulator::load_ptx(""); }, ThrowsMessage<InputError>(HasSubstr("`.version`")));
}

TEST(PtxParser, DamageIsNamed) {
  expect_refusal("add.s32 %r0, %r1 %r2;", "", "line 8: expected `,` or `;`, but found `%r2`");
  expect_refusal("bra NOWHERE;", "", "NOWHERE is not declared");
  expect_refusal("add.s32 %r8, %r1, %r2;", "", "%r8, which is not a declared register");
  expect_refusal("add.s32 %r0, %r9, %r2;", "", "%r9, which is not a declared register");
  expect_refusal("add.s32 %r0, %d1, %r2;", "", "needs 32 bits");
  expect_refusal("add.s32 %r0, %r1;", "", "too few operands");
  expect_refusal("add.s32 %r0, %r1, 1, 2;", "", "too many operands");
  expect_refusal("L: L: ret;", "", "declared twice");
  expect_refusal("mov.u32 %r0, 99999999999999999999;", "", "expected a number");
  expect_refusal("\x01", "", "0x01");
  expect_refusal("", ".global .u8 a[2] = {1, 2, 3};", "more values than fit");
}

TEST(PtxParser, HugeThingsAreRefusedOrCostNothing) {
  EXPECT_TRUE(run_all(kernel_text(".reg .b64 %many<2000000000>; mov.u64 %many1999999999, 0;")));
  expect_refusal("", ".global .b8 a[4000000000];", "at most");
  expect_refusal("", ".global .b64 a[60000000][60000000][60000000];", "at most");
  expect_refusal("", repeated(".global .b8 a#[60000000];", 2), "at most");
  expect_refusal(".shared .b8 a[1000000]; st.shared.u8 [a], 0;", "", "bytes of shared memory");
  expect_refusal(".local .b8 a[1000000]; st.local.u8 [a], 0;", "", "bytes of local memory");
  expect_refusal(std::string(100000, '{'), "", "nested scopes");
  expect_refusal("mov.b32 %r0, " + std::string(100000, '{'), "", "nested brackets");
}

TEST(PtxParser, CallsCannotMultiplyAKernelWithoutBound) {
  expect_refusal("call f40;", ".func f0() {}" + repeated(".func f^() { call f#; call f#; }", 40),
                 "calls inlined");
  expect_refusal("call f99;", ".func f0() {}" + repeated(".func f^() { call f#; }", 99),
                 "nested calls");
  EXPECT_THAT([] { run_all(kernel_text("call f;", ".func f() { call f; }")); },
              ThrowsMessage<Error>(HasSubstr("recursion")));
}

std::vector<std::string> words_of(const std::string& text) {
  std::vector<std::string> words;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t end = std::min(text.find_first_of(" .,;[]{}\n", at + 1), text.size());
    words.push_back(text.substr(at, end - at));
    at = end;
  }
  return words;
}

/// Whatever the text, the emulator runs it or throws Error. A sanitizer makes this test keener.
TEST(PtxParser, SurvivesRandomMutations) {
  const std::vector<Form> forms = all_forms();
  std::string registers = ".reg .b32 %u, %v, %half; .reg .b64 %x, %global, %shared;";
  for (const auto& [type, pools] :
       {std::pair("b16", "s g"), {"b32", "w n a f hh gg"}, {"b64", "l"}}) {
    for (const std::string& pool : words_of(std::string(" ") + pools)) {
      registers +=
          filled(std::string(".reg .") + type + " %?<4>, %r?, %r?<4>;", "?", pool.substr(1));
    }
  }
  registers += ".reg .b16 %rh; .reg .b64 %rd; .reg .pred %rp, %rp1;";
  const std::vector<std::string> numbers{
      " 0", " -1", " 31", " 65536", " 0x7fffffff", " 0x8000000000000000", " 1e99", " _"};

  const int rounds = test::is_full_run() ? 400000 : 6000;
  int ran = 0;
  for (int seed = 0; seed < rounds; ++seed) {
    std::mt19937 random(seed);
    const auto any = [&](const auto& list) { return list[random() % list.size()]; };
    const bool whole = seed % 2 == 0;
    std::vector<std::string> words = words_of(whole ? sample : any(forms).text + ";");
    for (int edits = 1 + random() % 3; edits > 0; --edits) {
      std::string& word = words[random() % words.size()];
      switch (random() % 6) {
        case 0: word.clear(); break;
        case 1: word += any(words); break;
        case 2: word = any(words); break;
        case 3: word = any(words_of(any(forms).text)); break;
        case 4: word = any(numbers); break;
        default: word.insert(random() % (word.size() + 1), 1, static_cast<char>(random()));
      }
    }
    std::string text;
    for (const std::string& word : words) text += word;
    try {
      run_all(whole ? text : kernel_text(registers + text));
      ++ran;
    } catch (const Error& error) {
      const std::string message = error.what();
      ASSERT_TRUE(message.starts_with("PTX line ") || message.starts_with("the arguments"))
          << seed << ": " << message;
    }
  }
  EXPECT_GT(ran, rounds / 50);
}

}  // namespace
}  // namespace warpfold::ptx_test
