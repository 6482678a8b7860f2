// Gradcheck of an op's VJP. Internal.
#pragma once

#include <pullback/check/case.h>
#include <pullback/check/report.h>

namespace pb::detail {

/// Holds the derivatives that nested tapes give, with respect to the inputs and the cotangents, to finite differences
/// of the usual VJP. There are no findings if the op has no higher derivatives.
std::vector<Finding> check_second_order(const Case& subject, std::uint64_t seed);

/// Whether nested tapes can differentiate the op's first sample twice. Its members do not tell, since a `compose` may
/// call an op that has none.
bool has_higher_derivatives(const OpDef& op);

}  // namespace pb::detail
