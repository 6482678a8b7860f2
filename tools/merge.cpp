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
  std::optional<DType> dtype;
  bool json = false;

  std::vector<Option> options() {
    std::vector<Option> all = model_options(
        source,
        {option("--out", out, "A new or empty folder").required(),
         option("--dtype", dtype, "Of the weights written: bf16 or fp32 (default: bf16 if the base is, else fp32)"),
         option("--json", json, "Print one JSON object")});
    std::ranges::find(all, "--adapter", &Option::name)->is_required = true;
    std::ranges::find(all, "--quant", &Option::name)->help =
        "nf4 merges into the base's NF4 rounding (default: none, the original weights)";
    return all;
  }

  void note_base(const lm::MergeResult& result) const {
    if (result.base == lm::Quant::nf4 && source.quant != lm::Quant::nf4) {
      note(
          "merged into NF4 weights, since the folder has no others, whatever --quant is"
          "\n  their rounding is now part of the model; to avoid that, give the unquantised model as --model");
    } else if (!source.quant && result.trained_on != lm::Quant::none) {
      note(text("merged into the original, dense weights; ",
                result.trained_on
                    ? "the adapter was trained on NF4, so this can lose part of its tuning"
                    : "the adapter does not record its base, and if that was NF4 this can lose part of its tuning",
                "\n  --quant nf4 keeps the tuning, at a cost in general quality; an adapter from finetune --quant none "
                "keeps both"));
    }
  }

  int run(const Program& /*program*/) const {
    try {
      const StopSignals signals;
      note_base(merge(source, out, dtype, [] { return StopSignals::received() != 0; }));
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
