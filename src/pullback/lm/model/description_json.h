// A description as JSON, as checkpoints hold it. Internal.
#pragma once

#include <pullback/lm/model/description.h>
#include <pullback/lm/text/json_fields.h>

namespace pb::lm {

/// Every setting, defaults included, so that a file means the same if those change.
JsonFields to_json(Description description);

/// Reads that, or the fields of a `DecoderConfig`, which checkpoints of format 1 hold. An unknown key, or settings that
/// make no model, are an `InputError`.
Description description_from(const JsonFields& fields);

}  // namespace pb::lm
