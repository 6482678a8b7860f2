#include <pullback/cli/print.h>
#include <pullback/lm/merge.h>

#include "lm_commands.h"
#include "model_options.h"
#include "notes.h"
#include "stop_signals.h"

namespace pb::cli {
namespace {

struct Merge {
  lm::ModelSource source;
  std::filesystem::path out;
  DType dtype = DType::bf16;
  bool json = false;

  std::vector<Option> options() {
    std::vector<Option> all = model_options(source, {option("--out", out, "A new or empty folder").required(),
                                                     option("--dtype", dtype, "Of the weights written: bf16 or fp32"),
                                                     option("--json", json, "Print one JSON object")});
    std::ranges::find(all, "--adapter", &Option::name)->is_required = true;
    return all;
  }

  int run(const Program& /*program*/) const {
    try {
      const StopSignals signals;
      merge(source, out, dtype, [] { return StopSignals::received() != 0; });
    } catch (const Error& error) {
      if (StopSignals::received() == 0) throw;
      note(error.what());
      return 128 + StopSignals::received();
    }
    print_line(json ? to_json({{"out", out.string()}}) : "wrote " + printable(out.native()));
    return 0;
  }
};

}  // namespace

Command merge_command() { return command<Merge>("merge", "Fold an adapter into its base, as a new model folder"); }

}  // namespace pb::cli
