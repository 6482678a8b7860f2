#include <pullback/lm/run/run_data.h>

#include <cmath>
#include <set>

namespace pb::lm {
namespace {

constexpr Index current_reading = 2;

/// Takes whole records, since the examples of one chat share their text.
Records hold_out(Records& records, double share, std::uint64_t seed) {
  const Index total = std::ssize(records.items);
  const Index count = std::max<Index>(1, std::llround(share * static_cast<double>(total)));
  require<InputError>(count < total, "--val ", share, " leaves none of the ", total, " records to train on");
  Shuffler shuffler(total, count, ~seed);
  const std::span<const Index> drawn = shuffler.at(0);
  const std::set<Index> chosen(drawn.begin(), drawn.end());
  Records held{records.source + " (held out)", {}};
  std::vector<Record> all = std::exchange(records.items, {});
  for (Index i = 0; i < total; ++i) (chosen.contains(i) ? held : records).items.push_back(std::move(all[i]));
  return held;
}

}  // namespace

RunSources RunSources::of(RunSettings& s) {
  set_default(s.reading, s.data_hash ? 1 : current_reading);
  require<InputError>(s.reading == 1 || s.reading == current_reading,
                      "the run reads its data by the rules of a later version of pullback");
  std::vector<std::string> data = s.more_data, held;
  if (s.data) data.insert(data.begin(), *s.data);
  if (s.val && !s.val_fraction()) held.push_back(*s.val);
  const std::string columns = s.columns.value_or("");
  return {{data, columns, true, held}, {held, columns, false, data}};
}

void make_data_paths_absolute(RunSettings& s) {
  const auto change = [](std::string& path) {
    if (path != "-") path = std::filesystem::absolute(path);
  };
  if (s.data) change(*s.data);
  std::ranges::for_each(s.more_data, change);
  if (s.val && !s.val_fraction()) change(*s.val);
}

RunRecords read_run_records(RunSettings& s) {
  const auto [data, held] = RunSources::of(s);
  require<InputError>(!data.paths.empty() && !data.paths[0].empty(), "--data is required");
  const auto read = [&](const DataSource& source) {
    return began_with_release(s) && source.paths.size() == 1 ? read_released_records(source.paths[0])
                                                             : read_records(source);
  };
  RunRecords records{read(data), {}};
  if (!held.paths.empty()) records.held = read(held);
  if (const double share = s.val_fraction().value_or(0); share > 0) {
    records.held = hold_out(records.training, share, s.seed.value_or(0));
  }
  make_data_paths_absolute(s);
  return records;
}

}  // namespace pb::lm
