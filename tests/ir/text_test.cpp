#include "ir/text.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "ir/verify.h"
#include "runtime/half.h"
#include "tests/ir/same_program.h"
#include "warpfold/error.h"

namespace warpfold::ir {
namespace {

using ::testing::HasSubstr;

constexpr std::string_view every_form = R"(warpfold ir 1
program "every form"

input x: f32[rows, n + 1] strides(s0, s1) align 16
output y: f16[rows, m]
input point: u64[]
scalar n: index
scalar eps: f64
assume rows <= 1024 && m % 4 == 0
temporary t: i32[rows * 4] align 256
error_word error: i32[1]

kernel first grid((rows + 3) / 4, 1, 2) threads(32, 4) {
  shared s: f32[128] align 16
  local r: bool[4]
  scratch big: bf16[m]
  let i = index32(block_x) * 4 + index32(thread_y)
  let v = x[ramp(i, 1, 4) if i < 7 align 16] * 2.0 + broadcast(-0.0, 4) * broadcast(inf, 4)
  y[ramp(0, 2, 4) if ramp(0, 1, 4) < m align 2 streaming] = f16(select(v < 0.1, -inf, v))
  s[ramp(thread_x, 1, 2) ahead] = nan
  unrolled for j in 0..i {
    vectorized for k in index32(1)..5 {
      r[k] = !(j == k) || (r[0] && r[1]) || r[2] ^ true
    }
  }
  for j in -3..rows - (m - 1) {
    stage j + 1 of 4 in s
    if (point[0] & 18446744073709551615) >> 3 != 0 {
      error[0] = 1
    } else {
      prefetch big[-(j + 1)]
    }
    barrier
  }
  let low, at = allreduce(s[0], i64(3)) over(thread_x, thread_z) identity(inf, i64(-1)) commutative(a, p; b, q -> min(a, b), select(a <= b, p, q))
  let before; total = scan(t[0]) over(thread_y) identity(i32(0)) ordered(a; b -> a + b)
  t[0] = shuffle_xor(before, 1) + shuffle_index(i32(1), total) + warp_reduce(max, ~total)
  t[1] = bitcast(i32, @llvm.nvvm.ex2<f32>(low, true)) - i32(index(3)) * neg(i32(2))
  let w = @"odd name"<f64, 2>(eps * 1e-300, f64(1.5))
  @sync(i32(0))
}

kernel second grid(1) threads(1) {
}
)";

void expect_round_trip(const Program& program) {
  const std::string text = to_text(program);
  const Program parsed = parse_program(text);
  EXPECT_TRUE(SameProgram()(program, parsed)) << text;
  EXPECT_EQ(to_text(parsed), text);
}

std::mt19937_64 seeded(int seed) { return std::mt19937_64(seed); }

Program program_of(Block body) { return {.name = "p", .functions = {{.body = std::move(body)}}}; }

Let let(const Expr& value) { return {variable("v", value->type, value->lanes), value}; }

std::string in_kernel(const std::string& body) {
  return "warpfold ir 1\ninput x: f32[n] output y: i32[n]\nkernel k {\n" + body + "\n}";
}

std::string repeated(const std::string& piece, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += piece;
  return text;
}

std::string refusal(const std::string& text) {
  try {
    parse_program(text);
  } catch (const InputError& error) {
    return error.what();
  }
  return "accepted";
}

std::string problem_in(const Program& program) {
  try {
    verify(program);
  } catch (const InputError& error) {
    return error.what();
  }
  return "accepted";
}

TEST(Text, EveryFormPrintsAsItWasWritten) {
  const Program program = parse_program(every_form);
  std::string expected(every_form);
  // The printer adds parentheses where C's precedence surprises.
  expected.replace(expected.find("r[2] ^ true"), 11, "(r[2] ^ true)");
  EXPECT_EQ(to_text(program), expected);
  expect_round_trip(program);
}

TEST(Text, OperatorsParseWithThePrecedenceOfC) {
  const Program program =
      parse_program(in_kernel("let v = n - 1 - n * 2 % 3 << 1 > 0x10 || n >= 2 && !(n != 3)"));
  const Expr n = program.parameters[0].shape[0];
  EXPECT_TRUE(equal(program.functions[0].body[0].as<Let>()->value,
                    ((n - 1 - n * 2 % 3) << 1) > 16 || (n >= 2 && !(n != 3))));
}

TEST(Text, RandomExpressionsOfEveryOperationSurvive) {
  const std::vector<DType> types{boolean,    i8,  u16,  i32, u32, i64,        u64,    f8e4m3,
                                 f8e5m2fnuz, f16, bf16, f32, f64, index_type, index32};
  std::mt19937_64 random = seeded(1);
  Program program = program_of({});
  std::vector<Expr> pool;
  for (const DType type : types) {
    const Var scalar("s", type);
    program.parameters.push_back({.role = ProgramParameter::Role::scalar, .scalar = scalar});
    program.temporaries.push_back(make_buffer({.name = "s", .type = type, .size = 8}));
    for (const Expr& e : {Expr(scalar), constant(type, 3), constant(type, -1), lowest(type)}) {
      pool.insert(pool.end(), {e, broadcast(e, 4)});
    }
  }
  const std::size_t leaves = pool.size();
  const auto pick = [&](const auto& suits) {
    for (;;) {
      const Expr& e = pool[random() % (random() % 2 == 0 ? leaves : pool.size())];
      if (suits(e)) return e;
    }
  };
  std::set<Op> seen;
  while (pool.size() < 3000) {
    const Expr first = pick([](const Expr&) { return true; });
    Node node{.op = static_cast<Op>(random() % (static_cast<int>(Op::call) + 1)),
              .type = random() % 4 == 0 ? types[random() % types.size()] : first->type,
              .lanes = random() % 4 == 0 ? 4 : first->lanes,
              .args = {first}};
    const auto of_type = [&](DType type) {
      return pick([&](const Expr& e) { return e->type == type && e->lanes == first->lanes; });
    };
    if (random() % 2 == 0)
      node.args.push_back(of_type(node.op == Op::load ? boolean : first->type));
    if (node.op == Op::select) node.args.insert(node.args.begin(), of_type(boolean));
    if (node.op == Op::fma) node.args.push_back(of_type(first->type));
    if (node.op == Op::dot) node.args = {first, of_type(u32), of_type(u32)};
    if (node.op == Op::pack) {
      node.type = u32;
      node.args.resize(first->type.bits == 8 ? 4 : 2, first);
    }
    if (is_comparison(node.op)) node.type = boolean;
    if (is_shuffle(node.op)) node.args = {first, constant(i32, 2)};
    if (node.op == Op::warp_reduce) node.integer = static_cast<int>(Op::max);
    if (node.op == Op::load) {
      node.buffer = program.temporaries[random() % types.size()];
      node.type = node.buffer->type;
    }
    if (node.op == Op::address) {
      node.buffer = program.temporaries[0];
      node.type = u64;
    }
    if (!node_problem(node).empty()) continue;
    seen.insert(node.op);
    program.functions[0].body.emplace_back(let(pool.emplace_back(make(node))));
  }
  // All but constant, variable and the five that are for definitions.
  EXPECT_EQ(seen.size(), static_cast<std::size_t>(Op::call) + 1 - 7);
  expect_round_trip(program);
}

TEST(Text, FloatConstantsKeepEveryBit) {
  std::mt19937_64 random = seeded(2);
  Block body;
  for (const DType type : {f16, bf16, f32, f64}) {
    for (const double value :
         {0.0, -0.0, 7.038531e-26, 5e-324, 1e-45, 6e-8, 65504.0, 3.4028235e38, std::nan(""),
          -std::nan(""), std::nan("0x4000000000000"), -HUGE_VAL}) {
      body.emplace_back(let(real_constant(type, value)));
    }
    for (int i = 0; i < 2000; ++i) {
      const std::uint64_t bits = random() >> (64 - type.bits);
      body.emplace_back(let(real_constant(type, runtime::float_from_bits(type, bits))));
    }
  }
  expect_round_trip(program_of(body));
  EXPECT_EQ(to_text(Expr(0.1F)), "0.1");
  EXPECT_EQ(to_text(Expr(std::nextafter(0.1F, 1.0F))), "0.10000001");
}

TEST(Text, AnyNameIsKeptAndNamesakesStayApart) {
  Program program = program_of({});
  Block& body = program.functions[0].body;
  Expr sum = thread_index(0);
  for (const std::string& name : std::vector<std::string>{
           "", "i", "i'1", "a.b", "a..b", "a.", "1", "thread_x", "inf", "let", "if", "else",
           "align", "with", "scan", "f32", "}\n#\"\\", "\xc3\xa9\xff", std::string("a\0b", 3)}) {
    for (int twice = 0; twice < 2; ++twice) {
      const Var var(name);
      const Buffer buffer =
          make_buffer({.name = name, .type = index_type, .scope = Scope::local, .size = 1});
      program.functions[0].allocations.push_back(buffer);
      append(body, {Let{var, sum}, If{.condition = true}, Store{buffer, var, var}});
      sum = var + load(buffer, var);
      program.name = name;
    }
  }
  expect_round_trip(program);
  EXPECT_EQ(to_text(Var("i") + Var("i")), "i + i'1");
}

TEST(Text, SharedNodesPrintOnceWhateverTheirSharing) {
  Expr doubled = cast(i64, thread_index(0));
  for (int i = 0; i < 200; ++i) doubled = doubled + doubled;
  Expr spread = cast(i64, thread_index(0));
  for (int i = 0; i < 20; ++i) spread = spread * spread;
  const Expr lanes = broadcast(spread, 4);
  const Program program = program_of({let(doubled), let(cast(i64, ramp(0, 1, 4)) * lanes + lanes)});
  EXPECT_LT(to_text(program).size(), 10000U);
  expect_round_trip(program);

  const auto chain = [] {
    Expr e = block_index(0);
    for (int i = 0; i < 20; ++i) e = e + i;
    return e;
  };
  const Expr once = chain();
  EXPECT_THAT(to_text(once * once), HasSubstr("in $1 * $1"));
  EXPECT_EQ(to_text(once * once), to_text(chain() * chain()));
}

TEST(Text, FilesReadAsEditorsSaveThem) {
  const std::string expected = to_text(parse_program(in_kernel("y[0] = 1")));
  for (const std::string end : {"\n", "\r\n", "\r"}) {
    const std::string head = "\xef\xbb\xbf# caf\xc3\xa9" + end + "warpfold ir 1" + end +
                             "input\tx : f32[n,] // in" + end + "output y:i32[n]" + end;
    EXPECT_EQ(to_text(parse_program(head + "kernel k{y[0]=1;} # end")), expected);
    EXPECT_THAT(refusal(head + "kernel k{z[0]=1}"), HasSubstr("line 5, column 10"));
  }
  EXPECT_THAT(refusal(std::string("\xff\xfew\0", 4)), HasSubstr("UTF-8"));
  EXPECT_THAT(refusal(""), HasSubstr("warpfold ir 1"));
  EXPECT_THAT(refusal("warpfold ir 2"), HasSubstr("version 1"));
}

TEST(Text, MistakesAreReportedWithTheirPlace) {
  for (const auto& [body, message] : std::vector<std::pair<std::string, std::string>>{
           {"y[0] = m", "line 4, column 8: 'm' is not defined here"},
           {"for i in 0..2 { let a = 1 }\ny[a] = 1", "line 5, column 3: 'a' is not defined"},
           {"let n = 1", "'n' is already defined"},
           {"let inf = 1", "'inf' is reserved"},
           {"barrier\n  local r: f32[1]\n  x[0] = 1", "line 6, column 3: x is an input"},
           {"barrier local r: f32[thread_x]", "column 9: thread_x is not defined here"},
           {"local r: f32[index(y[0])]", "load cannot be used here"},
           {"local r: f32[-1]", "cannot be negative"},
           {"local r: f32", "needs a size"},
           {"y[0] = x[0]", "the stored value must be i32, but x[0] is f32"},
           {"let a = x[0] + y[0]", "column 14: operand 2 of add must be f32, but y[0] is i32"},
           {"let a = ramp(0, 1, 2) + ramp(0, 1, 4)", "must be index in 4 lanes"},
           {"y[y[0]] = 1", "an index must be index"},
           {"y[0 if n] = 1", "the predicate must be bool"},
           {"y[0 align 12] = 1", "not a power of two"},
           {"if n {}", "the condition must be bool"},
           {"for i in 0..y[0] {}", "a bound must be index"},
           {"y[0] = 2147483648", "2147483648 is not a value of type i32"},
           {"y[0] = 1.5", "1.5 is not a value of type i32"},
           {"let a = u64(-1)", "-1 is not a value of type u64"},
           {"let a = 9223372036854775808", "is not a value of type index"},
           {"let a = f16(1e5)", "is not a value of type f16"},
           {"let a = 4x", "4x is not a value"},
           {"let a = exp(n)", "exp needs floats, not index"},
           {"let a = min(n)", "min takes 2 operands, not 1"},
           {"let a = select()", "select takes 3 operands, not 0"},
           {"let a = n && n", "&& needs bools"},
           {"let a = frobnicate(n)", "there is no function 'frobnicate'"},
           {"let a = bitcast(i64, x[0])", "equal width"},
           {"let a = shuffle_xor(n, 1)", "32-bit"},
           {"let a = shuffle_up(y[0], y[1])", "constant distance"},
           {"let a = warp_reduce(sub, y[0])", "associative"},
           {"let a = $1", "not defined by a with"},
           {"let a = \"b", "no closing quote"},
           {"let a = scan(n)", "let prefixes; totals = scan"},
           {"let t = allreduce(n) over(thread_x) identity(0) ordered(a; b -> a + n)",
            "n is not defined"},
           {"let t = allreduce(n) over(thread_x) identity() ordered(a; b -> a)", "one identity"},
           {"let t, u = allreduce(n) over() identity(0) ordered(a; b -> a)", "expected 1 names"},
           {"if true {", "expected a statement or '}', but found the end of the text"}}) {
    EXPECT_THAT(refusal(in_kernel(body)), HasSubstr(message)) << body;
  }
  EXPECT_THAT(refusal("warpfold ir 1\nassume true\ninput x: f32[n + 1]"),
              HasSubstr("line 3, column 1: n is not defined"));
}

TEST(Text, TextPastTheLimitsIsRefused) {
  constexpr int many = 100000;
  std::string names = "let a = with $0 = n";
  for (int i = 1; i < many; ++i)
    names += ", $" + std::to_string(i) + " = -$" + std::to_string(i - 1);
  std::string doubling = "let a = with $0 = n";
  for (int i = 1; i < 40; ++i) doubling += fmt::format(", ${0} = ${1} * ${1}", i, i - 1);
  for (const std::string& body : {
           doubling + " in $39",
           repeated("barrier ", text_limits::statements + 1),
           repeated("} kernel b {", text_limits::declarations),
           "let a = " + repeated("(", many),
           "let a = " + repeated("-", many),
           "let a = " + repeated("abs(", many),
           "let a = " + repeated("x[", many),
           "let a = " + repeated("@f<i8>(", many),
           "let a = " + repeated("n || n && n | n ^ n & n == n < n << n + n * (", many),
           "let a = n" + repeated(" + n", many),
           names + " in $1",
           repeated("if true {", many),
           repeated("if true {} else ", many),
           std::string(text_limits::text_bytes, ' '),
           std::string("let a = broadcast(n, 1025)"),
           std::string("let a = ramp(n, n, 99999999999999999999)"),
           std::string("local r: f32[4] align 8192"),
           std::string("local r: f32[1 << 60]"),
           std::string("local r: f32[4294967296 * 4294967296]"),
           std::string("} kernel b threads(9000) {"),
           std::string("} kernel b threads(1024, 1024, 1024) {"),
           std::string("} kernel b grid(4294967296, 4294967296) {"),
       }) {
    EXPECT_THAT(refusal(in_kernel(body)), HasSubstr("limit of")) << body.substr(0, 60);
  }
  EXPECT_THAT(refusal("warpfold ir 1 input x: f32[" + repeated("1, ", 65) + "]"),
              HasSubstr("limit"));
  EXPECT_THAT(refusal("warpfold ir 1 input x: f32[" + repeated("65536, ", 4) + "]"),
              HasSubstr("limit"));
}

TEST(Text, TheDeepestExpressionSurvives) {
  Expr e = thread_index(0);
  for (int depth = 1; depth < text_limits::expression_depth; ++depth) e = thread_index(1) - e;
  expect_round_trip(program_of({let(e)}));
}

TEST(Text, DamagedTextIsReadOrRefusedButNothingWorse) {
  std::mt19937_64 random = seeded(3);
  int accepted = 0;
  for (int i = 0; i < 3000; ++i) {
    std::string text(every_form);
    const std::string piece = text.substr(random() % text.size(), random() % 6);
    text.replace(random() % text.size(), random() % 6, piece);
    if (const std::string message = refusal(text); message == "accepted") {
      expect_round_trip(parse_program(text));
      ++accepted;
    } else {
      EXPECT_TRUE(message.starts_with("line ")) << message;
    }
  }
  EXPECT_GT(accepted, 30);
}

TEST(Verifier, FindsWhatTextCannotExpress) {
  const Var i("i");
  const Buffer stray =
      make_buffer({.name = "stray", .type = f32, .scope = Scope::local, .size = 1});
  const For loop{.var = i, .begin = 0, .end = 2};
  EXPECT_EQ(problem_in(program_of({loop})), "accepted");
  EXPECT_THAT(problem_in(program_of({loop, loop})),
              HasSubstr("`for i in 0..2`: i is defined twice"));
  EXPECT_THAT(problem_in(program_of({loop, let(i + 1)})),
              HasSubstr("`let v = i + 1`: i is not defined"));
  EXPECT_THAT(problem_in(program_of({Let{i, i}})), HasSubstr("i is not defined"));
  EXPECT_THAT(problem_in(program_of({Let{i, 1.0F}})), HasSubstr("must be f32"));
  EXPECT_THAT(problem_in(program_of({Let{i, {}}})), HasSubstr("missing"));
  EXPECT_THAT(problem_in(program_of({Store{}})), HasSubstr("no buffer"));
  EXPECT_THAT(problem_in(program_of({let(load(stray, 0))})), HasSubstr("stray is not declared"));
  EXPECT_THAT(problem_in(program_of({let(make(Op::add, {ramp(0, 1, 4), 1}))})),
              HasSubstr("4 lanes"));
  EXPECT_THAT(problem_in(program_of({let(make({.op = Op::read, .name = "x"}))})),
              HasSubstr("definitions"));

  Program two{.functions = {{.allocations = {stray}}, {.body = {Store{stray, 0, 1.0F}}}}};
  EXPECT_THAT(problem_in(two), HasSubstr("stray is not declared"));
  two.temporaries = {stray};
  EXPECT_THAT(problem_in(two), HasSubstr("global memory"));
}

}  // namespace
}  // namespace warpfold::ir
