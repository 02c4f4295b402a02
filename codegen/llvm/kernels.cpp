// Kernels, their arguments and their statements.
#include <fmt/core.h>
#include <llvm/IR/DIBuilder.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/IR/Module.h>

#include <optional>
#include <unordered_map>

#include "codegen/llvm/emitter.h"
#include "codegen/llvm/words.h"
#include "passes/pipeline.h"
#include "runtime/grid_rows.h"
#include "warpfold/error.h"

namespace warpfold::codegen {
namespace {

using llvm::Value;

class KernelEmitter {
 public:
  KernelEmitter(const ir::Program& program, std::size_t position, const LlvmTarget& target,
                llvm::Module& module)
      : function_(program.functions[position]),
        signature_(ir::signature_of(program, position)),
        target_(target),
        module_(module),
        b_(module.getContext()),
        memory_(b_, target.is_gpu(), [this](const Expr& e) { return evaluate(e); }) {}

  void emit(llvm::DIBuilder* debug, llvm::DIFile* file) {
    llvm::Function* const kernel = declare();
    if (debug != nullptr) {
      kernel->setSubprogram(
          debug->createFunction(file, kernel->getName(), "", file, 0,
                                debug->createSubroutineType(debug->getOrCreateTypeArray({})), 0,
                                llvm::DINode::FlagZero, llvm::DISubprogram::SPFlagDefinition));
    }
    b_.SetInsertPoint(new_block(kernel));
    locate();
    memory_.allocate_locals(function_);
    llvm::Argument* argument = kernel->arg_begin();
    for (const auto& pointer : signature_.pointers) memory_.place(pointer.buffer, argument++);
    for (const Var& word : signature_.words) bind(word, from_word(argument++, word->type));
    for (const ir::Buffer& map : signature_.maps) memory_.place(map, argument++);
    if (target_.is_gpu()) {
      emit_gpu_body();
    } else {
      emit_cpu_body(argument, argument + 1, argument + 2);
      emit_cpu_entry(kernel);
    }
  }

 private:
  llvm::BasicBlock* new_block(llvm::Function* parent = nullptr) {
    return llvm::BasicBlock::Create(b_.getContext(), "",
                                    parent != nullptr ? parent : b_.GetInsertBlock()->getParent());
  }

  llvm::Function* new_function(const std::vector<llvm::Type*>& arguments, const std::string& name) {
    auto* const function =
        llvm::Function::Create(llvm::FunctionType::get(b_.getVoidTy(), arguments, false),
                               llvm::Function::ExternalLinkage, name, module_);
    function->setDoesNotThrow();
    if (!target_.cpu.empty()) function->addFnAttr("target-cpu", target_.cpu);
    if (!target_.features.empty()) function->addFnAttr("target-features", target_.features);
    if (target_.decorate) target_.decorate(*function, function_);
    return function;
  }

  // On a CPU this is an inner function, since only an argument can be marked noalias. It also takes
  // the range of blocks and the scratch memory.
  llvm::Function* declare() {
    std::vector<llvm::Type*> types(signature_.pointers.size(), b_.getPtrTy(target_.global_space));
    types.resize(types.size() + signature_.words.size(), b_.getInt64Ty());
    const std::size_t first_map = types.size();
    types.resize(first_map + signature_.maps.size(), b_.getPtrTy());
    const bool gpu = target_.is_gpu();
    if (!gpu) types.insert(types.end(), {b_.getInt64Ty(), b_.getInt64Ty(), b_.getPtrTy()});
    llvm::Function* const kernel = new_function(types, signature_.symbol + (gpu ? "" : ".blocks"));
    for (llvm::Argument& argument : kernel->args()) {
      if (!argument.getType()->isPointerTy()) continue;
      const unsigned i = argument.getArgNo();
      if (gpu && i >= first_map) {
        const ir::Buffer& map = signature_.maps[i - first_map];
        argument.addAttr(llvm::Attribute::getWithByValType(b_.getContext(), array_type(b_, map)));
        argument.addAttr(
            llvm::Attribute::getWithAlignment(b_.getContext(), llvm::Align(map->alignment)));
        // Without this, taking its address would copy it to the stack.
        argument.addAttr(llvm::Attribute::get(b_.getContext(), "nvvm.grid_constant"));
        continue;
      }
      const auto* pointer = i < signature_.pointers.size() ? &signature_.pointers[i] : nullptr;
      if (pointer != nullptr && pointer->aliased) continue;
      argument.addAttr(llvm::Attribute::NoAlias);
      if (pointer != nullptr && !pointer->written) argument.addAttr(llvm::Attribute::ReadOnly);
    }
    if (gpu) {
      kernel->setCallingConv(target_.kernel_convention);
      kernel->setConvergent();
    } else {
      kernel->setLinkage(llvm::Function::InternalLinkage);
    }
    return kernel;
  }

  Value* from_word(Value* word, DType type) {
    Value* const bits = b_.CreateTrunc(word, b_.getIntNTy(type.bits));
    return type.is_bool() ? b_.CreateIsNotNull(bits) : b_.CreateBitCast(bits, value_type(b_, type));
  }

  Value* launch_index(const Expr& source, std::uint64_t limit) {
    Value* const value = evaluate(source);
    if (auto* const call = llvm::dyn_cast<llvm::IntrinsicInst>(value)) {
      call->addRangeRetAttr(
          {llvm::APInt(source->type.bits, 0), llvm::APInt(source->type.bits, limit)});
    }
    return value;
  }

  // Leaves the kernel if the block only fills the last row, and otherwise returns its flat index.
  Value* block_in_rows(Value* column) {
    Value* const row = launch_index(target_.block_row, (1U << 31) / runtime::blocks_per_row);
    Value* const block =
        b_.CreateNSWAdd(column, b_.CreateNSWMul(row, b_.getInt32(runtime::blocks_per_row)));
    llvm::BasicBlock* const test = new_block();
    llvm::BasicBlock* const spare = new_block();
    llvm::BasicBlock* const body = new_block();
    b_.CreateCondBr(b_.CreateIsNull(row), body, test);
    b_.SetInsertPoint(test);
    Value* const blocks = evaluate(passes::legalized(function_.grid[0], {}));
    b_.CreateCondBr(b_.CreateICmpULT(block, b_.CreateTrunc(blocks, block->getType())), body, spare);
    b_.SetInsertPoint(spare);
    b_.CreateRetVoid();
    b_.SetInsertPoint(body);
    return block;
  }

  // In the memory that the launch asks for.
  void place_dynamic_shared() {
    auto* const all = new llvm::GlobalVariable(
        module_, llvm::ArrayType::get(b_.getInt8Ty(), 0), false, llvm::GlobalValue::ExternalLinkage,
        nullptr, signature_.symbol + "_dynamic", nullptr, llvm::GlobalValue::NotThreadLocal,
        target_.shared_space);
    for (const auto& [buffer, offset] : function_.shared_offsets) {
      all->setAlignment(std::max(all->getAlign().valueOrOne(), llvm::Align(buffer->alignment)));
      memory_.place(buffer, b_.CreateConstGEP1_64(b_.getInt8Ty(), all, offset));
    }
  }

  void place_static_shared() {
    for (std::size_t i = 0; i < function_.allocations.size(); ++i) {
      const ir::Buffer& buffer = function_.allocations[i];
      if (buffer->scope != ir::Scope::shared) continue;
      llvm::Type* const type = array_type(b_, buffer);
      auto* const global = new llvm::GlobalVariable(
          module_, type, false, llvm::GlobalValue::InternalLinkage, llvm::UndefValue::get(type),
          fmt::format("{}_shared{}", signature_.symbol, i), nullptr,
          llvm::GlobalValue::NotThreadLocal, target_.shared_space);
      global->setAlignment(llvm::Align(buffer->alignment));
      memory_.place(buffer, global);
    }
  }

  void emit_gpu_body() {
    function_.shared_offsets.empty() ? place_static_shared() : place_dynamic_shared();
    const auto& threads = function_.threads;
    Value* const thread = launch_index(target_.thread_index, threads[0] * threads[1] * threads[2]);
    bind(ir::thread_index(0), b_.CreateZExt(thread, b_.getInt64Ty()));
    constexpr std::int64_t most_blocks = std::int64_t{1} << 31;
    const std::int64_t blocks = ir::as_integer(function_.grid[0]).value_or(most_blocks);
    Value* block =
        launch_index(target_.block_index, std::clamp<std::int64_t>(blocks, 1, most_blocks));
    if (target_.block_row.defined() && may_have_rows(function_)) block = block_in_rows(block);
    bind(ir::block_index(0), b_.CreateZExt(block, b_.getInt64Ty()));
    emit(function_.body);
    b_.CreateRetVoid();
  }

  void emit_cpu_body(Value* begin, Value* end, Value* scratch) {
    const std::vector<Expr> offsets = ir::scratch_offsets(function_);
    auto offset = offsets.begin();
    for (const ir::Buffer& buffer : function_.allocations) {
      if (buffer->scope != ir::Scope::scratch) continue;
      memory_.place(buffer, b_.CreatePtrAdd(scratch, evaluate(passes::legalized(*offset++, {}))));
    }
    bind(ir::thread_index(0), b_.getInt64(0));
    emit_loop(ir::block_index(0), begin, end, function_.body);
    // Streaming stores are weakly ordered, and the caller may be on another thread.
    if (streams_) b_.CreateFence(llvm::AtomicOrdering::SequentiallyConsistent);
    b_.CreateRetVoid();
  }

  // The runtime::CpuFunction.
  void emit_cpu_entry(llvm::Function* kernel) {
    llvm::Type* const word = b_.getInt64Ty();
    llvm::Function* const entry =
        new_function({b_.getPtrTy(), word, word, b_.getPtrTy()}, signature_.symbol);
    b_.SetInsertPoint(new_block(entry));
    b_.SetCurrentDebugLocation({});
    std::vector<Value*> arguments;
    for (unsigned i = 0; i < signature_.pointers.size() + signature_.words.size(); ++i) {
      Value* const slot = b_.CreateConstInBoundsGEP1_32(word, entry->getArg(0), i);
      arguments.push_back(b_.CreateLoad(kernel->getArg(i)->getType(), slot));
    }
    arguments.insert(arguments.end(), {entry->getArg(1), entry->getArg(2), entry->getArg(3)});
    b_.CreateCall(kernel, arguments)->setTailCall();
    b_.CreateRetVoid();
  }

  void bind(const Var& var, Value* value) { variables_[var->integer] = value; }

  Value* evaluate(const Expr& e) {
    if (e->op == ir::Op::variable) {
      const auto found = variables_.find(e->integer);
      if (found == variables_.end()) throw Error(fmt::format("{} has no value here", e->name));
      return found->second;
    }
    if (const auto found = values_.find(e.node()); found != values_.end()) {
      return found->second.value;
    }
    Value* value = nullptr;
    if (e->op == ir::Op::load) {
      value = memory_.load(*e.node());
    } else if (e->op == ir::Op::address) {
      value = memory_.address_of(*e.node());
    } else if (e->op == ir::Op::pack) {
      value = pack(e);
    } else {
      value = emit_operation(b_, target_, *e.node(), evaluate(e->args));
    }
    values_[e.node()] = {e, value};
    return value;
  }

  // Elements that are adjacent in memory are loaded as whole words.
  Value* pack(const Expr& e) {
    if (const Expr parts = interleaved(e->args); parts.defined()) {
      return b_.CreateBitCast(evaluate(parts), value_type(b_, u32, e->lanes));
    }
    if (!are_adjacent_loads(e->args)) {
      return emit_operation(b_, target_, *e.node(), evaluate(e->args));
    }
    const Expr& first = e->args[0];
    const Expr& ramp = first->args[0];
    const Expr& guard = first->args[1];
    return from_lanes(b_, e->lanes, [&](int lane) {
      const Expr run = ir::ramp(ramp->args[0] + ramp->args[1] * ir::constant(ramp->type, lane),
                                ir::constant(ramp->type, 1), static_cast<int>(e->args.size()));
      const Expr word = ir::load(first->buffer, run, guard->lanes > 1 ? guard->args[0] : guard);
      return b_.CreateBitCast(evaluate(word), b_.getInt32Ty());
    });
  }

  std::vector<Value*> evaluate(const std::vector<Expr>& list) {
    std::vector<Value*> values;
    for (const Expr& e : list) values.push_back(evaluate(e));
    return values;
  }

  void locate() {
    if (llvm::DISubprogram* const scope = b_.GetInsertBlock()->getParent()->getSubprogram()) {
      b_.SetCurrentDebugLocation(llvm::DILocation::get(b_.getContext(), statement_, 0, scope));
    }
  }

  void emit(const ir::Block& block) {
    for (std::size_t i = 0; i < block.size(); ++i) {
      const ir::Stmt& stmt = block[i];
      ++statement_;
      locate();
      values_.clear();
      const auto* store = stmt.as<ir::Store>();
      const auto* next = i + 1 < block.size() ? block[i + 1].as<ir::Store>() : nullptr;
      if (store != nullptr && next != nullptr && memory_.store_interleaved(*store, *next)) {
        ++i;
        ++statement_;
        continue;
      }
      std::visit([this](const auto& s) { this->emit_statement(s); },
                 static_cast<const ir::Stmt::variant&>(stmt));
    }
  }

  void emit_statement(const ir::Let& let) { bind(let.var, evaluate(let.value)); }
  void emit_statement(const ir::Prefetch& prefetch) { memory_.prefetch(prefetch); }

  void emit_statement(const ir::Store& store) {
    streams_ |= store.streaming;
    memory_.store(store);
  }

  void emit_statement(const ir::Call& call) {
    emit_call(b_, target_, call.name, b_.getVoidTy(), evaluate(call.args));
  }

  void emit_statement(const ir::For& loop) {
    Value* const begin = evaluate(loop.begin);
    emit_loop(loop.var, begin, evaluate(loop.end), loop.body);
  }

  void emit_statement(const ir::If& branch) {
    Value* const condition = evaluate(branch.condition);
    llvm::BasicBlock* const then_block = new_block();
    llvm::BasicBlock* const else_block = new_block();
    llvm::BasicBlock* const after = new_block();
    b_.CreateCondBr(condition, then_block, else_block);
    for (const auto& [start, body] :
         {std::pair(then_block, &branch.then_body), std::pair(else_block, &branch.else_body)}) {
      resume_at(start);
      emit(*body);
      b_.CreateBr(after);
    }
    resume_at(after);
  }

  template <class Abstract>
  void emit_statement(const Abstract& /*statement*/) {
    throw Error("a collective or a barrier reached code generation without being lowered");
  }

  // Keeps the blocks in program order, which SPIR-V requires.
  void resume_at(llvm::BasicBlock* block) {
    block->moveAfter(b_.GetInsertBlock());
    b_.SetInsertPoint(block);
  }

  // Tests at the bottom, the form in which invariant loads can be hoisted.
  void emit_loop(const Var& var, Value* begin, Value* end, const ir::Block& body) {
    llvm::Type* const type = value_type(b_, var->type);
    begin = b_.CreateSExtOrTrunc(begin, type);
    end = b_.CreateSExtOrTrunc(end, type);
    llvm::BasicBlock* const before = b_.GetInsertBlock();
    llvm::BasicBlock* const top = new_block();
    llvm::BasicBlock* const after = new_block();
    b_.CreateCondBr(b_.CreateICmpSLT(begin, end), top, after);
    resume_at(top);
    llvm::PHINode* const counter = b_.CreatePHI(type, 2);
    counter->addIncoming(begin, before);
    bind(var, counter);
    emit(body);
    Value* const next = b_.CreateNSWAdd(counter, llvm::ConstantInt::get(type, 1));
    counter->addIncoming(next, b_.GetInsertBlock());
    b_.CreateCondBr(b_.CreateICmpSLT(next, end), top, after);
    resume_at(after);
  }

  struct Known {
    Expr node;  // Keeps the key's address from being reused.
    Value* value;
  };

  const ir::Function& function_;
  const ir::Signature signature_;
  const LlvmTarget& target_;
  llvm::Module& module_;
  Builder b_;
  Memory memory_;
  std::unordered_map<std::int64_t, Value*> variables_;
  std::unordered_map<const ir::Node*, Known> values_;  // Within the current statement.
  unsigned statement_ = 0;
  bool streams_ = false;
};

}  // namespace

bool may_have_rows(const ir::Function& function) {
  const auto blocks = ir::as_integer(function.grid[0]);
  return !blocks || *blocks > runtime::most_blocks_without_rows(function.threads[0]);
}

void emit_kernels(const ir::Program& program, const LlvmTarget& target, bool locations,
                  llvm::Module& module) {
  std::optional<llvm::DIBuilder> debug;
  llvm::DIFile* file = nullptr;
  if (locations) {
    module.addModuleFlag(llvm::Module::Warning, "Debug Info Version", llvm::DEBUG_METADATA_VERSION);
    file = debug.emplace(module).createFile("program", "");
    debug->createCompileUnit(llvm::DISourceLanguageName(llvm::dwarf::DW_LANG_C), file, "warpfold",
                             true, "", 0, "", llvm::DICompileUnit::LineTablesOnly);
  }
  for (std::size_t i = 0; i < program.functions.size(); ++i) {
    KernelEmitter(program, i, target, module).emit(debug ? &*debug : nullptr, file);
  }
  if (debug) debug->finalize();
}

}  // namespace warpfold::codegen
