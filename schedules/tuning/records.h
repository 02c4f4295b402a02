// The tuning file: a line for each piece of work and target, with the values of its knobs.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

namespace warpfold::tuning {

using Values = std::map<std::string, int>;
/// By "TARGET | WORK".
using Records = std::map<std::string, Values>;

/// The TARGET of its records. It leaves out a CPU's features, which change no tile's best size.
std::string recorded_name(const std::string& target);

/// Follows WARPFOLD_TUNING, else XDG_DATA_HOME, else HOME. Empty if there is to be none.
std::filesystem::path records_file();

/// None if there is no such file. It is read again only once it has changed.
std::shared_ptr<const Records> read_records(const std::filesystem::path& file);

/// Replaces the lines of these records, and keeps all other lines. Any number of processes may do
/// so at once; a reader sees the old file or the new one.
void update_records(const std::filesystem::path& file, const Records& changes);

}  // namespace warpfold::tuning
