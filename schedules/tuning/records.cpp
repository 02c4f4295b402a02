#include "schedules/tuning/records.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <mutex>
#include <optional>
#include <sstream>
#include <vector>

#include "runtime/settings.h"
#include "warpfold/error.h"

namespace warpfold::tuning {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view title = "warpfold tuning ";
constexpr std::string_view version = "1";

struct Line {
  std::string text;
  std::string key;  // Empty for the title, a comment or a blank line.
  Values values;
};

// With one space between words, and none round them.
std::string tidied(const std::string& text) {
  std::istringstream words(text);
  std::string result;
  for (std::string word; words >> word;) result += (result.empty() ? "" : " ") + word;
  return result;
}

// None unless it has the form of a record.
std::optional<Line> parse_record(const std::string& text) {
  const std::size_t first = text.find('|');
  const std::size_t second = text.rfind('|');
  if (first == second) return std::nullopt;
  Line line{.key = recorded_name(tidied(text.substr(0, first))) + " | " +
                   tidied(text.substr(first + 1, second - first - 1))};
  std::istringstream pairs(text.substr(second + 1));
  for (std::string pair; pairs >> pair;) {
    const std::size_t equals = pair.find('=');
    if (equals == std::string::npos) return std::nullopt;
    const auto value = runtime::parse_number<int>(pair.substr(equals + 1));
    if (!value) return std::nullopt;
    line.values[pair.substr(0, equals)] = *value;
  }
  return line;
}

// Ends a line at LF, CRLF or CR.
bool read_line(std::istream& in, std::string& text) {
  text.clear();
  char c = 0;
  while (in.get(c) && c != '\n' && c != '\r') text += c;
  if (in && c == '\r' && in.peek() == '\n') in.ignore();
  return !in.fail() || !text.empty();
}

// None if the file is absent.
std::vector<Line> read_lines(const fs::path& file) {
  std::ifstream in(file);
  std::error_code error;
  if (!fs::exists(file, error)) return {};
  if (!in || fs::is_directory(file, error)) {
    throw InputError(fmt::format("cannot read the tuning file {}. Set WARPFOLD_TUNING to a file",
                                 file.native()));
  }
  std::vector<Line> lines;
  const auto refuse = [&](std::string_view problem) {
    return InputError(fmt::format("{}:{}: {}", file.native(), lines.size() + 1, problem));
  };
  bool titled = false;
  for (std::string text; read_line(in, text);) {
    if (lines.empty() && text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
    const std::string content = tidied(text.substr(0, text.find('#')));
    std::optional<Line> line = titled && !content.empty() ? parse_record(content) : Line();
    if (!line) throw refuse("expected TARGET | WORK | KNOB=NUMBER ... Mend or delete the line");
    if (!titled && !content.empty()) {
      if (!content.starts_with(title)) {
        throw refuse(
            fmt::format("a tuning file is UTF-8 text that starts with '{}{}'", title, version));
      }
      if (content.substr(title.size()) != version) {
        throw refuse(
            fmt::format("this Warpfold reads version {} of tuning files, not {}. Upgrade it",
                        version, content.substr(title.size())));
      }
      titled = true;
    }
    line->text = text;
    lines.push_back(*std::move(line));
  }
  if (!titled) lines.push_back({fmt::format("{}{}", title, version)});
  return lines;
}

// Closing it releases its lock.
struct Descriptor {
  explicit Descriptor(int number) : number(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number); }
  int number;
};

}  // namespace

std::string recorded_name(const std::string& target) {
  const std::size_t options = std::min(target.find(','), target.size());
  return target.substr(0, std::min(target.find('+'), options)) + target.substr(options);
}

fs::path records_file() {
  if (const char* named = std::getenv("WARPFOLD_TUNING")) return named;
  for (const auto& [variable, rest] : {std::pair("XDG_DATA_HOME", ""), {"HOME", ".local/share"}}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder == '/') return fs::path(folder) / rest / "warpfold/tuning.txt";
  }
  return {};
}

std::shared_ptr<const Records> read_records(const fs::path& file) {
  struct stat status{};
  if (stat(file.c_str(), &status) != 0) return std::make_shared<Records>();
  const std::string stamp =
      fmt::format("{} {} {} {} {}", file.native(), status.st_ino, status.st_size,
                  status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
  static std::mutex mutex;
  static std::string kept_stamp;
  static std::shared_ptr<const Records> kept;
  const std::scoped_lock lock(mutex);
  if (stamp != kept_stamp) {
    Records records;
    for (Line& line : read_lines(file)) {
      if (!line.key.empty()) records[line.key] = std::move(line.values);
    }
    kept = std::make_shared<Records>(std::move(records));
    kept_stamp = stamp;
  }
  return kept;
}

void update_records(const fs::path& link, const Records& changes) {
  std::error_code ignored;
  const fs::path file = fs::weakly_canonical(fs::absolute(link), ignored);
  const auto require = [&](bool done) {
    if (done) return;
    throw Error(
        fmt::format("cannot write {}: {}. Set WARPFOLD_TUNING to a file in a writable folder",
                    link.native(), std::strerror(errno)));
  };
  fs::create_directories(file.parent_path(), ignored);
  const Descriptor folder(open(file.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  require(folder.number >= 0);
  flock(folder.number, LOCK_EX);  // Some network file systems have no locks.

  std::string text;
  for (const Line& line : read_lines(file)) {
    if (!changes.contains(line.key)) text += line.text + "\n";
  }
  if (text.empty()) text = fmt::format("{}{}\n", title, version);
  for (const auto& [key, values] : changes) {
    text += key + " |";
    for (const auto& [knob, value] : values) text += fmt::format(" {}={}", knob, value);
    text += "\n";
  }
  const std::string partial = fmt::format("{}.{}.partial", file.native(), getpid());
  const Descriptor out(open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  const bool done = out.number >= 0 &&
                    write(out.number, text.data(), text.size()) == std::ssize(text) &&
                    fsync(out.number) == 0 && rename(partial.c_str(), file.c_str()) == 0;
  const int reason = errno;
  unlink(partial.c_str());
  errno = reason;
  require(done);
}

}  // namespace warpfold::tuning
