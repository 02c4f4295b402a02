#include "tests/codegen/emulator/ptx/forms.h"

#include <fmt/core.h>

#include <sstream>

namespace warpfold::ptx_test {
namespace {

struct Table {
  std::vector<Form> forms;

  /// `<a,b>` stands for one form with each of the choices.
  void add(const std::string& text, double relative = 0, double absolute = 0) {
    const std::size_t open = text.find('<');
    if (open == std::string::npos) return forms.push_back({text, relative, absolute});
    const std::size_t close = text.find('>', open);
    std::istringstream choices(text.substr(open + 1, close - open - 1) + ",");
    for (std::string choice; std::getline(choices, choice, ',');) {
      add(text.substr(0, open) + choice + text.substr(close + 1), relative, absolute);
    }
  }

  /// Adds `text` for each of `types`, which are such as "s32:w u64:l". In it, T is the type, and X
  /// the letters of its registers.
  void each(const std::string& types, const std::string& text, double relative = 0,
            double absolute = 0) {
    for (const auto& [type, letters] : listed(types)) {
      std::string filled;
      for (const char c : text) filled += c == 'T' ? type : c == 'X' ? letters : std::string(1, c);
      add(filled, relative, absolute);
    }
  }

  static std::vector<std::pair<std::string, std::string>> listed(const std::string& types) {
    std::vector<std::pair<std::string, std::string>> result;
    std::istringstream words(types);
    for (std::string word; words >> word;) {
      result.emplace_back(word.substr(0, word.find(':')), word.substr(word.find(':') + 1));
    }
    return result;
  }
};

const std::string integers = "s16:s u16:s s32:w u32:w s64:l u64:l ";
const std::string long_integers = "s32:w u32:w s64:l u64:l ";
const std::string untyped = "b16:s b32:w b64:l ";
const std::string halves = "f16:h f16x2:hh ";
const std::string bfloats = "bf16:g bf16x2:gg ";
const std::string unary = " %rX, %X0";
const std::string binary = " %rX, %X0, %X1";
const std::string ternary = " %rX, %X0, %X1, %X2";

void add_integers(Table& t) {
  t.each(integers, "<add,sub,mul.lo,mul.hi,min,max>.T" + binary);
  t.each(integers, "<mad.lo,mad.hi,sad>.T" + ternary);
  t.each(integers, "mov.T %rX, 0; setp.ne.T %t, %X1, 0; @%t <div,rem>.T" + binary);
  t.each("s16x2:w u16x2:w", "<add,min,max>.T" + binary);
  t.each("s32:w s16x2:w", "<min,max>.relu.T" + binary);
  t.each("s16:s s32:w s64:l", "<neg,abs>.T" + unary);
  t.add("<add,sub>.sat.s32 %rw, %w0, %w1");
  t.add("mul.wide.<s,u>16 %rw, %s0, %s1");
  t.add("mul.wide.<s,u>32 %rl, %w0, %w1");
  t.add("mad.wide.<s,u>16 %rw, %s0, %s1, %w2");
  t.add("mad.wide.<s,u>32 %rl, %w0, %w1, %l2");
  t.add("mul24.<lo,hi>.<s,u>32 %rw, %w0, %w1");
  t.add(
      "<mad24.lo.s,mad24.lo.u,mad24.hi.s,mad24.hi.u,mad24.hi.sat.s,mad.hi.sat.s>32 %rw, %w0, %w1, "
      "%w2");
  t.add("<dp4a,dp2a.lo,dp2a.hi>.<s,u>32.<s,u>32 %rw, %w0, %w1, %w2");
  t.each(long_integers, "add.cc.T %rX, %X0, %X1; addc.cc.T %rX1, %X1, %X2; addc.u32 %rw2, 0, 0");
  t.each(long_integers, "sub.cc.T %rX, %X0, %X1; subc.cc.T %rX1, %X1, %X2; subc.u32 %rw2, 0, 0");
  t.each(long_integers, "mad.<lo,hi>.cc.T" + ternary +
                            "; madc.<lo,hi>.cc.T %rX1, %X2, %X1, %X0; addc.u32 %rw2, 0, 0");
}

void add_bits(Table& t) {
  t.each(untyped + "pred:p", "<and,or,xor>.T" + binary);
  t.each(untyped + "pred:p", "<not,mov>.T" + unary);
  t.each(untyped, "cnot.T" + unary);
  t.each(untyped, "<shl,shr>.T %rX, %X0, <%n1,%w1,0,5,15,16,31,32,64>");
  t.each(integers, "shr.T %rX, %X0, <%n1,%w1,5,16,31,32,63,64>");
  t.each("b32:w b64:l", "<popc,clz>.T %rw, %X0");
  t.each("b32:w b64:l", "brev.T" + unary);
  t.each(long_integers, "bfind<,.shiftamt>.T %rw, %X0");
  t.each(long_integers, "bfe.T %rX, %X2, %n0, %n1");
  t.each(long_integers, "bfe.T %rX, %X0, <0,7,31>, <0,1,8>");
  t.each("b32:w b64:l", "bfi.T %rX, %X2, %X1, %n0, %n1");
  t.add("shf.<l,r>.<clamp,wrap>.b32 %rw, %w0, %w2, <%n1,%w1>");
  t.add("szext.<clamp,wrap>.<s,u>32 %rw, %w0, <%n1,%w1>");
  t.add("bmsk.<clamp,wrap>.b32 %rw, %n0, %n1");
  t.add("and.b32 %u, %n0, 31; sub.s32 %v, %n1, 8; fns.b32 %rw, %w2, %u, %v");
  t.add("lop3.b32 %rw, %w0, %w1, %w2, <0x80,0xfe,0x96,0xe8,0x1a,0xca>");
  t.add("lop3.<and,or>.b32 %rw|%rp, %w0, %w1, %w2, 0x40, %p0");
  t.add("prmt.b32<,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16> %rw, %w0, %w2, %w1");
  t.add("mov.b32 %rw, {%s0, %s1}; mov.b64 %rl, {%w0, %w1}; mov.b64 %rl1, {%s0, %s1, %s2, %s0}");
  t.add("mov.b32 {%rs, %rs1}, %w0; mov.b64 {%rw, %rw1}, %l0; mov.b64 {_, _, %rs2, _}, %l1");
  t.add(
      "{ .reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %w0; mov.b32 %rw, {d, a, c, b}; cvt.s32.s8 "
      "%rw1, c; }");
}

void add_floats(Table& t) {
  const std::string rounding = "<.rn,.rz,.rm,.rp>";
  t.each("f32:f", "<add,sub,mul><,.rz,.rm,.rp><,.ftz><,.sat>.T" + binary);
  t.each("f32:f", "fma" + rounding + "<,.ftz><,.sat>.T" + ternary);
  t.each("f64:d", "<add,sub,mul,div>" + rounding + ".T" + binary);
  t.each("f64:d", "fma" + rounding + ".T" + ternary);
  t.each("f32:f f64:d", "mad.rn.T" + ternary);
  t.each("f32:f", "div" + rounding + "<,.ftz>.T" + binary);
  t.each("f32:f", "<rcp,sqrt>" + rounding + "<,.ftz>.T" + unary);
  t.each("f64:d", "<rcp,sqrt>" + rounding + ".T" + unary);
  t.each(halves, "<add,sub,mul><,.ftz><,.sat>.T" + binary);
  t.each(halves, "fma.rn<,.ftz><,.sat,.relu>.T" + ternary);
  t.each(bfloats, "<add,sub,mul>.rn.T" + binary);
  t.each(bfloats, "fma.rn<,.relu>.T" + ternary);
  t.each(halves + "f32:f", "<neg,abs><,.ftz>.T" + unary);
  t.each(bfloats + "f64:d", "<neg,abs>.T" + unary);
  t.each(halves + "f32:f", "<min,max><,.ftz><,.NaN><,.xorsign.abs>.T" + binary);
  t.each(bfloats, "<min,max><,.NaN><,.xorsign.abs>.T" + binary);
  t.each("f64:d", "<min,max>.T" + binary);
  t.each("f32:f f64:d", "copysign.T" + binary);
  t.each("f32:f f64:d", "testp.<finite,infinite,number,notanumber,normal,subnormal>.T %rp, %X0");
}

void add_approximations(Table& t) {
  const double subnormal = 0x1p-147;
  t.each("f32:f", "div.<approx,full><,.ftz>.T" + binary, 0x1p-21, subnormal);
  t.each("f32:f", "<rcp,sqrt,rsqrt,ex2>.approx<,.ftz>.T" + unary, 0x1p-21, subnormal);
  t.each("f32:f", "lg2.approx<,.ftz>.T" + unary, 0x1p-21, 0x1p-21);
  t.add("<sin,cos>.approx<,.ftz>.f32 %rf, %a0", 0, 0x1p-20);
  t.add("tanh.approx.f32 %rf, %f0", 0x1p-10);
  t.add("<rcp,rsqrt>.approx.ftz.f64 %rd, %d0", 0x1p-18);
  t.add("rsqrt.approx.f64 %rd, %d0", 0x1p-48);
  t.each(halves, "<ex2,tanh>.approx.T" + unary, 0x1p-9, 0x1p-24);
  t.each(bfloats, "<ex2.approx.ftz,tanh.approx>.T" + unary, 0x1p-6, 0x1p-133);
}

void add_comparisons(Table& t) {
  const std::string any = "<eq,ne,lt,le,gt,ge,equ,neu,ltu,leu,gtu,geu,num,nan>";
  t.each(integers, "setp.<eq,ne,lt,le,gt,ge>.T %rp, %X0, %X1");
  t.each("u16:s u32:w u64:l", "setp.<lo,ls,hi,hs>.T %rp, %X0, %X1");
  t.each(untyped, "setp.<eq,ne>.T %rp, %X0, %X1");
  t.each("f32:f f64:d f16:h bf16:g", "setp." + any + ".T %rp, %X0, %X1");
  t.each("f32:f f16:h", "setp.<eq,ltu>.ftz.T %rp, %X0, %X1");
  t.each("s32:w f32:f f16x2:hh bf16x2:gg", "setp.lt<.and,.or,.xor>.T %rp|%rp1, %X0, %X1, <,!>%p2");
  t.each("s32:w f32:f f16x2:hh bf16x2:gg", "setp.lt.T %rp|%rp1, %X0, %X1");
  t.each(integers + "f32:f f64:d", "set.le.<u32,s32,f32>.T %rw, %X0, %X1");
  t.each("s32:w f32:f f16:h", "set.ge.<f16,bf16>.T %rs, %X0, %X1");
  t.each("f16:h bf16:g", "set.gtu.<u16,s16>.T %rs, %X0, %X1");
  t.each(halves + bfloats, "set.neu.<u32,s32>.T %rw, %X0, %X1");
  t.each("f16x2:hh bf16x2:gg", "set.gt.xor.T.T %rw, %X0, %X1, %p2");
  t.each(untyped + "f32:f f64:d", "selp.T %rX, %X0, %X1, %p2");
  t.each(untyped, "slct.T.s32 %rX, %X1, %X2, %w0");
  t.each(untyped, "slct<,.ftz>.T.f32 %rX, %X1, %X2, %f0");
}

void add_conversions(Table& t) {
  const std::string rounding = "<.rn,.rz,.rm,.rp>";
  const std::string integral = "<.rni,.rzi,.rmi,.rpi>";
  const std::string all_integers = "s8:s u8:s " + integers;
  const auto bits = [](const std::string& type) { return std::stoi(type.substr(1)); };
  for (const auto& [to, r] : Table::listed(all_integers)) {
    for (const auto& [from, x] : Table::listed(all_integers)) {
      // Saturation is refused where it could change nothing.
      const bool fits =
          to[0] == from[0] ? bits(to) >= bits(from) : to[0] == 's' && bits(to) > bits(from);
      t.add(fmt::format("cvt{}.{}.{} %r{}, %{}0", fits ? "" : "<,.sat>", to, from, r, x));
    }
    t.each("f16:h f32:f f64:d", fmt::format("cvt{}.{}.T %r{}, %X0", integral, to, r));
    t.each("f16:h f32:f f64:d", fmt::format("cvt{}.T.{} %rX, %{}0", rounding, to, r));
    if (bits(to) == 8) continue;
    t.add(fmt::format("cvt{}.{}.bf16 %r{}, %g0", integral, to, r));
    t.add(fmt::format("cvt{}.bf16.{} %rg, %{}0", rounding, to, r));
  }
  t.add("cvt.<s,u>16.<s,u>8 %rl, %l0");
  t.add("cvt.<rmi,rpi>.ftz.s32.f32 %rw, %f0");
  t.add("cvt.rn.sat.f32.s32 %rf, %w0");
  t.each("f16:h bf16:g f32:f f64:d", "cvt" + integral + ".T.T" + unary);
  t.each("f16:h f32:f f64:d", "cvt.sat.T.T" + unary);
  t.add("cvt<,.rpi>.ftz<,.sat>.f32.f32 %rf, %f0");
  t.each("f16:h bf16:g", "cvt" + rounding + ".T.f32 %rX, %f0");
  t.each("f16:h bf16:g f32:f", "cvt" + rounding + ".T.f64 %rX, %d0");
  t.each("f16:h bf16:g", "cvt<,.ftz>.f32.T %rf, %X0");
  t.each("f16:h bf16:g f32:f", "cvt.f64.T %rd, %X0");
  t.add("cvt.rn.f16.bf16 %rh, %g0; cvt.rn.bf16.f16 %rg, %h0");
  t.add("cvt.rp<.ftz,.sat>.f16.f32 %rh, %f0");
  t.add("cvt.rp<.ftz,.sat>.f32.f64 %rf, %d0");
  t.add("cvt<.ftz,.sat>.f64.f32 %rd, %f0");
  t.each("f16:h bf16:g", "cvt.<rn,rz><.relu,.satfinite,.relu.satfinite>.T.f32 %rX, %f0");
  t.each("f16x2:hh bf16x2:gg", "cvt.<rn,rz><,.relu><,.satfinite>.T.f32 %rX, %f0, %f1");
  t.add("cvt.<rna,rna.satfinite,rn,rz,rn.relu,rz.relu>.tf32.f32 %rf, %f0");
  t.add("cvt.rn.satfinite<,.relu>.<e4m3x2,e5m2x2>.f32 %rs, %f0, %f1");
  t.add("cvt.rn.satfinite<,.relu>.<e4m3x2,e5m2x2>.f16x2 %rs, %hh0");
  t.add("cvt.rn<,.relu>.f16x2.<e4m3x2,e5m2x2> %rhh, %s0");
  t.add("cvt.pack.sat.<u16,s16>.s32 %rw, %w0, %w1");
  t.add("cvt.pack.sat.<u8,s8,u4,s4,u2,s2>.s32.b32 %rw, %w0, %w1, %w2");
}

void add_memory(Table& t) {
  for (const std::string space : {"global", "shared"}) {
    const std::string at = "[%" + space + "]";
    const std::string fill = fmt::format("st.{}.v2.b64 {}, {{%l0, %l1}}; ", space, at);
    t.add(fmt::format("{}ld.volatile.{}.<s8,u8,s16,u16,s32,u32> %rl, [%{}+4]", fill, space, space));
    t.add(fmt::format("{}ld.{}.v2.<s8,u16,b32> {{%rw, %rw1}}, {}", fill, space, at));
    t.add(fmt::format("{}st.{}.v2.<b8,b16,b32> {}, {{%w0, %w1}}; ld.{}.b64 %rl, {}", fill, space,
                      at, space, at));
    // The form gives what the atomic operation returned, and what it left in memory.
    const auto atomic = [&](const std::string& types, const std::string& operation,
                            const std::string& more = "") {
      for (const auto& [type, x] : Table::listed(types)) {
        const std::string size = x == "l" || x == "d"               ? "b64"
                                 : x == "s" || x == "h" || x == "g" ? "b16"
                                                                    : "b32";
        t.each(type + ":" + x, fmt::format("st.volatile.{0}.{1} {2}, %X0; atom.{0}.{3}.T %rX, {2}, "
                                           "%X1{4}; ld.volatile.{0}.{1} %rX1, {2}",
                                           space, size, at, operation, more));
      }
    };
    atomic("u32:w s32:w u64:l f32:f f64:d", "add");
    atomic(halves + bfloats, "add.noftz");
    atomic(long_integers, "<min,max>");
    atomic("u32:w", "<inc,dec>");
    atomic("b32:w b64:l", "<and,or,xor,exch>");
    atomic(untyped, "cas", ", %X2");
  }
  const std::string around =
      "st.volatile.global.v2.b32 [%global], {%X0, %X1}; {}; ld.volatile.global.v2.b32 {%rX, %rX1}, "
      "[%global]";
  const auto on_pair = [&](const std::string& types, const std::string& text) {
    t.each(types, std::string(around).replace(around.find("{}"), 2, text));
  };
  on_pair("f32:f", "red.global.add.v2.T [%global], {%X1, %X2}");
  on_pair("f16x2:hh bf16x2:gg", "red.global.<add,min,max>.noftz.v2.T [%global], {%X1, %X2}");
  const std::string source =
      "st.shared.v2.b64 [%shared], {%l2, %l2}; st.global.v2.b64 [%global], {%l0, %l1}; membar.gl; "
      "and.b32 %u, %n0, 15; ";
  const std::string wait = "; cp.async.wait_all; ld.shared.v2.b64 {%rl, %rl1}, [%shared]";
  for (const char* size : {"<4,8,16>", "16, %u", "16, %p0"}) {
    t.add(source + "cp.async.ca.shared.global [%shared], [%global], " + size + wait);
  }
  t.add(
      "cvta.shared.u64 %x, %shared; st.u32 [%x], %w0; ld.shared.u32 %rw, [%shared]; "
      "isspacep.<shared,global,local> %rp, %x");
}

void add_cross_lane(Table& t) {
  t.add(
      "shfl.sync.<up,down,bfly,idx>.b32 %rw|%rp, %w2, <%n0,3>, <0,31,20,0x1800,0x181f,0x101f,%w1>, "
      "-1");
  t.add("vote.sync.<all,any,uni>.pred %rp, <,!>%p1, <-1,%half>");
  t.add("vote.sync.ballot.b32 %rw, <,!>%p0, -1");
  t.add("vote.sync.ballot.b32 %u, %p0, %half; and.b32 %rw, %u, %half");
  t.each("b32:n b64:l", "match.any.sync.T %rw, %X2, <-1,%half>");
  t.each("b32:n b64:l", "match.all.sync.T %rw|%rp, %X1, <-1,%half>");
  t.add(
      "redux.sync.<add.u32,add.s32,min.u32,min.s32,max.u32,max.s32,and.b32,or.b32,xor.b32> %rw, "
      "%w2, <-1,%half>");
  t.add("elect.sync %u|%rp, <-1,%half>; selp.b32 %rw, %u, 0, %rp");
  t.add(
      "bar.red.popc.u32 %rw, 1, %p2; bar.red.and.pred %rp, 1, !%p1; barrier.red.or.pred %rp1, 2, "
      "128, %p1");
  t.add(
      "mov.u32 %rw, "
      "%<laneid,lanemask_eq,lanemask_lt,lanemask_le,lanemask_gt,lanemask_ge,ntid.x,ntid.y,nctaid.z,"
      "tid.y>");
  t.add("movmatrix.sync.aligned.m8n8.trans.b16 %rw, %w2");

  const std::string sync = "; bar.warp.sync -1; ";
  const std::string fill =
      "bar.warp.sync -1; st.shared.v4.b32 [%shared], {%w0, %w1, %w2, %f2}" + sync;
  const std::string row = "xor.b64 %x, %shared, 0x50; ";
  for (const auto& [count, suffixes] : {std::pair("x1", ""), {"x2", "1"}, {"x4", "123"}}) {
    std::string results = "%rw";
    std::string sources = "%f0";
    for (const char* c = suffixes; *c != 0; ++c) {
      results += fmt::format(", %rw{}", *c);
      sources += fmt::format(", %hh{}", *c - '1');
    }
    const std::string shape = fmt::format(".sync.aligned.m8n8.{}<,.trans>.shared.b16 ", count);
    t.add(fill + row + "ldmatrix" + shape + "{" + results + "}, [%x]; bar.warp.sync -1");
    t.add(fill + row + "stmatrix" + shape + "[%x], {" + sources + "}" + sync +
          "ld.shared.v2.b64 {%rl, %rl1}, [%shared]");
  }
}

}  // namespace

std::vector<Form> all_forms() {
  Table table;
  for (const auto add : {add_integers, add_bits, add_floats, add_approximations, add_comparisons,
                         add_conversions, add_memory, add_cross_lane}) {
    add(table);
  }
  return table.forms;
}

}  // namespace warpfold::ptx_test
