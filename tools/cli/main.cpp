// The command line of the warpfold program.

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>
#include <map>
#include <new>

#include "graph/networks/networks.h"
#include "tools/cli/commands.h"
#include "warpfold/tune.h"

namespace warpfold::cli {
namespace {

using Command = ExitStatus (*)(const Options&);

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", WARPFOLD_VERSION);
    app_.require_subcommand(0, 1);

    add_json(add("targets", "List the back ends and the devices", targets_command));

    CLI::App& run = add_workload("run", "Run on .npy files", run_command);
    add_list(run, "-o,--output", options_.outputs, "OUT.npy", "Once for each output");
    add_threads(run);
    run.add_flag("--emulate", options_.emulate, "Run a GPU target's code on the CPU");

    CLI::App& check = add_workload("check",
                                   "Compare with the reference, and look for faults, on "
                                   "every target or those named",
                                   check_command);
    check.get_option("--target")->expected(1, -1);
    check.add_flag("--emulate", options_.emulate, "Use the emulator even if there is a device");
    check.add_flag_callback(
        "--no-compare", [this] { options_.compare = false; },
        "Look only for faults, which is far quicker");
    check.add_option("--seed", options_.seed, "For the inputs and the order of warps");
    add_json(check);
    add_launch(check);

    CLI::App& bench = add_workload("bench", "Time on a device", bench_command);
    bench.add_flag("--profile", options_.profile, "Add the time and memory of a model's layers");
    add_threads(bench);
    add_json(bench);

    CLI::App& compile = add_workload("compile", "Write the generated code", compile_command);
    compile.get_option("--target")->expected(1, -1);
    compile.add_option("--emit", format_, "What to write")
        ->check(CLI::IsMember({"ir", "source", "llvm", "asm", "binary", "library"}))
        ->capture_default_str();
    compile.add_option("--variant", options_.variant, "Which variant, if sizes vary at run time")
        ->check(CLI::NonNegativeNumber);
    compile
        .add_option("--capacity", options_.capacity,
                    "Keep an ONNX file's caches, with so many rows")
        ->check(CLI::PositiveNumber);
    add_list(compile, "--state", options_.state, "INPUT=OUTPUT", "Keep this pair between runs");
    add_output(compile);
    compile.add_flag("--json", options_.json, "Print each kernel's launch and resources");

    CLI::App& tune =
        add_workload("tune", "Search for a faster schedule, and record it", tune_command);
    tune.add_option("--seconds", options_.seconds, "The time to spend")->capture_default_str();
    add_threads(tune);
    add_json(tune);

    CLI::App& opt = add("opt", "Run passes on IR text", opt_command);
    opt.add_option("FILE", options_.what, "IR text")->required();
    add_list(opt, "--pass", options_.passes, "NAME", "A pass, or all; may repeat");
    opt.add_flag("--print-after-all", options_.print_after_all, "Print the IR after every pass");
    add_output(opt);

    add_imagenet(add("imagenet", "Time whole networks", imagenet_command));
  }

  ExitStatus run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& request) {
      app_.exit(request);
      return success;
    } catch (const CLI::ParseError& error) {
      const auto chosen = app_.get_subcommands();
      const std::string name = chosen.empty() ? "" : chosen[0]->get_name() + " ";
      throw InputError(std::string(error.what()) + ". See `warpfold " + name + "--help`");
    }
    if (app_.get_subcommands().empty()) throw InputError("name a command.\n" + app_.help());
    if (format_ == "library") return export_command(options_);
    options_.format = formats_.at(format_);
    const Command command = commands_.at(app_.get_subcommands()[0]);
    if (command == compile_command && options_.targets.size() > 1) {
      throw InputError("only --emit library takes more than one --target");
    }
    return command(options_);
  }

 private:
  /// An option that takes one value each time it is given.
  static CLI::Option* add_list(CLI::App& command, const char* name,
                               std::vector<std::string>& values, const char* type,
                               const char* help) {
    return command.add_option(name, values, help)->type_name(type)->allow_extra_args(false);
  }
  void add_output(CLI::App& command) {
    add_list(command, "-o,--output", options_.outputs, "FILE", "Instead of standard output")
        ->expected(1);
  }
  void add_json(CLI::App& command) {
    command.add_flag("--json", options_.json, "Print one JSON object a line");
  }
  void add_threads(CLI::App& command) {
    command.add_option("--threads", options_.threads, "CPU threads; by default one a core")
        ->check(CLI::Range(1, 1024));
  }

  void add_launch(CLI::App& command) {
    CLI::Option* what = command.get_option("WHAT");
    what->description(what->get_description() + ". Also a .ptx or .hsaco file");
    LaunchOptions& own = options_.launch;
    command.option_defaults()->group("For a .ptx or .hsaco file");
    command.add_option("--grid", own.grid, "Blocks, such as 64 or 8,8")->type_name("X[,Y[,Z]]");
    command.add_option("--block", own.block, "Threads in a block")->type_name("X[,Y[,Z]]");
    command.add_option("--shared", own.shared_bytes, "Bytes of dynamic shared memory");
    command.add_option("--kernel", own.kernel, "Its name, if the file holds several");
    add_list(command, "--arg", own.arguments, "[NAME=]VALUE",
             "Once for each parameter: FILE.npy, a value such as i32:1000, null, bytes:HEX, or a "
             "new array such as zeros:f32:64,1000 (or empty:, or random:)");
    add_list(command, "--save", own.saves, "NAME=FILE", "Write an array afterwards, as .npy");
  }

  void add_imagenet(CLI::App& command) {
    ImagenetOptions& own = options_.imagenet;
    std::vector<std::string> names = graph::network_names();
    names.emplace_back("all");
    add_list(command, "--network", own.networks, "NAME", "May repeat")->check(CLI::IsMember(names));
    add_list(command, "--onnx", own.files, "FILE", "May repeat");
    add_list(command, "--shape", options_.shapes, "SIZES", "Once for each input of the file");
    const auto add_count = [&](const char* name, auto& value, int most, const char* help) {
      command.add_option(name, value, help)->check(CLI::Range(1, most))->capture_default_str();
    };
    add_count("--repeat", own.repeat, 1'000'000, "Timed runs");
    add_count("--thread", own.concurrent, 256, "Runs at once");
    add_count("--batch", own.batch, 1 << 16, "Images in a run");
    add_threads(command);
    command.add_option("--model", own.model, "Only labels the output");
    command.add_option("--device", own.device, "Only labels the output");
    command.add_flag("--percentiles", own.percentiles, "Add the spread of the times");
    command.add_flag("--profile", own.profile, "Add each layer's time and memory");
    CLI::Option* image = command.add_option("--image", own.image, "Add a photo's top five classes");
    command.add_option("--labels", own.labels, "A file of class names, one a line")->needs(image);
    const auto add_colours = [&](const char* name, std::vector<float>& values) {
      return command.add_option(name, values, "Of red, green and blue; by default ImageNet's")
          ->expected(3)
          ->delimiter(',')
          ->needs(image);
    };
    add_colours("--mean", own.mean);
    add_colours("--std", own.deviation)->check(CLI::PositiveNumber);
    command.add_flag("--emulate", options_.emulate, "Compare a GPU's answer with the CPU's");
    add_json(command);
  }

  CLI::App& add(const char* name, const char* help, Command function) {
    CLI::App& command = *app_.add_subcommand(name, help);
    commands_[&command] = function;
    add_list(command, "--target", options_.targets, "KIND[:ARCH][,OPTION...]",
             "Such as cpu, cuda:sm_90,math=fast or rocm:gfx1100,warp=64")
        ->expected(1);
    return command;
  }

  CLI::App& add_workload(const char* name, const char* help, Command function) {
    CLI::App& command = add(name, help, function);
    command
        .add_option("WHAT", options_.what,
                    "An .onnx file, an IR text file, or one of " + by_name::operator_names())
        ->required();
    add_list(command, "-i,--input", options_.inputs, "IN.npy",
             "Once for each input, or one .npz with a model's inputs by name");
    add_list(command, "--shape", options_.shapes, "SIZES",
             "An input's, such as 64,1000; a name, as in rows,1000, is a run-time size");
    command.add_option("--dtype", options_.dtype, "By default the input files', else f32");
    add_list(command, "--set", options_.settings, "KEY=VALUE",
             "An operator's key (axis), a run-time size or a scalar");
    return command;
  }

  CLI::App app_{"Warpfold compiles tensor expressions for GPUs and CPUs.", "warpfold"};
  std::map<const CLI::App*, Command> commands_;
  Options options_;
  std::string format_ = "asm";
  const std::map<std::string, Format> formats_{{"ir", Format::ir},
                                               {"source", Format::source},
                                               {"llvm", Format::llvm},
                                               {"asm", Format::assembly},
                                               {"binary", Format::binary}};
};

int report(const char* message, ExitStatus status) {
  std::fflush(stdout);
  std::fprintf(stderr, "warpfold: %s\n", message);
  return status;
}

}  // namespace
}  // namespace warpfold::cli

int main(int argc, char** argv) {
  using namespace warpfold::cli;
  // A write past the file size limit then fails like any other, and its temporary is removed.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    const ExitStatus status = CommandLine().run(argc, argv);
    for (const std::string& warning : warpfold::take_tuning_warnings()) {
      report(("warning: " + warning).c_str(), status);
    }
    const bool written = std::fflush(stdout) == 0 && std::ferror(stdout) == 0;
    return written ? status : report("cannot write standard output", failure);
  } catch (const warpfold::InputError& error) {
    return report(error.what(), bad_usage);
  } catch (const std::bad_alloc&) {
    return report("out of memory", failure);
  } catch (const std::exception& error) {
    return report(error.what(), failure);
  }
}
