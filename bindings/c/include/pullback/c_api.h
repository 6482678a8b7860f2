/* pullback from C: any registered op by name, with its shapes and its VJP, on DLPack tensors. See docs/c-api.md.
 *
 *   pb_call_new -> pb_call_set(PB_INPUT) -> pb_call_forward -> pb_call_get(PB_OUTPUT)
 *               -> pb_call_set(PB_COTANGENT) -> pb_call_vjp -> pb_call_get(PB_GRADIENT) -> pb_call_free
 *
 * Strings are UTF-8. A null pointer is an error unless a comment allows it. Any thread may use a call, one at a time.
 */
#ifndef PULLBACK_C_API_H
#define PULLBACK_C_API_H

/* NOLINTBEGIN(modernize-*, performance-enum-size): this is C */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

struct DLManagedTensorVersioned; /* from <dlpack/dlpack.h>, version 1 */

/* Versions and errors */

/* Grows when something is added. Nothing is ever changed or removed. */
#define PB_API_VERSION 2
/* That of the library that was loaded, and its release, such as "0.1.0". */
int32_t pb_api_version(void);
const char* pb_version(void);

/* Treat a value that you do not know as PB_FAILED. */
typedef int32_t pb_status;
enum {
  PB_OK = 0,
  PB_BAD_INPUT = 1, /* a wrong argument, name, attribute, shape, dtype or device, or steps out of order */
  PB_OUT_OF_MEMORY = 2,
  PB_FAILED = 3 /* anything else, such as a fault that a kernel found */
};

/* The message of this thread's last failure, or "". It is valid until the next one. */
const char* pb_last_error(void);

/* The process */

/* PB_OK if there is a usable GPU; else PB_BAD_INPUT, and the message says why not. */
pb_status pb_check_cuda(void);
/* Waits for a cudaStream_t (null: the default stream), and reports the first fault that a kernel found. */
pb_status pb_synchronize(void* stream);
/* Gives the driver the idle GPU memory of calls that had no allocator. It waits for the GPU. */
pb_status pb_release_cached_memory(void);
/* "deterministic", "tf32" and "debug" are 0 or 1; "cpu_threads" is a count, or 0 for the default. */
pb_status pb_set_option(const char* name, int64_t value);
pb_status pb_get_option(const char* name, int64_t* value);

/* Ops. These strings live as long as the library. */

/* In alphabetical order. */
pb_status pb_op_count(size_t* count);
pb_status pb_op_name(size_t index, const char** name);

/* A JSON object, which may gain keys. Lists are in the order of declaration.
 *
 *   {"name": "rms_norm", "differentiable": true, "composes_higher": false,
 *    "inputs": [FIELD...], "outputs": [FIELD...], "aux": [FIELD...], "attrs": [ATTR...]}
 *   FIELD: {"name": "x", "pattern": "*N D", "dtype": null or "int32"..., "list": false, "optional": false,
 *           "differentiable": true, "frozen": false, "mutated": false, "held": false, "wide": false, "saved": true,
 *           "saved_for": null or an input, "view_of": null or an input, "in_place_of": null or an input}
 *   ATTR:  {"name": "eps", "default": 1e-6, "choices": [only for a choice],
 *           "type": "bool", "int", "float", "optional_float", "string", "ints" or "choice"}
 *
 * "aux" tensors are made by the forward for the VJP alone. Infinities and NaN travel as "inf", "-inf" and "nan".
 * With "composes_higher", higher derivatives may read inputs that the VJP does not; see docs/c-api.md.
 */
pb_status pb_op_describe(const char* op, const char** json);

/* Calls */

/* One use of an op: its attributes and its tensors. */
typedef struct pb_call pb_call;

/* `attrs` is a JSON object; those that it leaves out keep their defaults, and null means "{}". */
pb_status pb_call_new(const char* op, const char* attrs, pb_call** call);
/* Null is allowed. Tensors that `pb_call_get` gave stay valid. */
void pb_call_free(pb_call* call);

/* The call's GPU work goes on this cudaStream_t; by default on null, the default stream. Inputs must be ready on that
 * stream, and results are ready on it. The host does not wait. The stream may be one that is being captured, if the
 * call has an allocator. Without one, a result's memory is reused in this stream's order once you drop it. */
pb_status pb_call_set_stream(pb_call* call, void* stream);

/* Takes results, saved tensors and workspaces on the call's device from the caller. `allocate` returns memory aligned
 * to 16 bytes, or null. `release` may come from any thread, and after `pb_call_free`; on the GPU, while work on the
 * block is still queued on the call's stream, so blocks must be reused in stream order. */
typedef void* (*pb_allocate_fn)(void* context, size_t bytes);
typedef void (*pb_release_fn)(void* context, void* data, size_t bytes);
pb_status pb_call_set_allocator(pb_call* call, pb_allocate_fn allocate, pb_release_fn release, void* context);

/* For an op that draws random numbers itself instead of taking a key as an input. The default is 0. */
pb_status pb_call_set_seed(pb_call* call, uint64_t seed);

/* A call's tensors are named after the op's fields; the items of a list are "parts.0", "parts.1" and so on. */
typedef int32_t pb_group;
enum {
  PB_INPUT = 0,     /* set: the inputs, and any "held" result that the op should take as given */
  PB_OUTPUT = 1,    /* get, after infer or forward */
  PB_SAVED = 2,     /* get, after infer or forward: the inputs, outputs and aux that the VJP reads; set, to restore */
  PB_COTANGENT = 3, /* set, by the output's name; one that is left out counts as zero */
  PB_GRADIENT = 4   /* get, after vjp, by the input's name; in the input's dtype or a wider one */
};

enum {
  PB_WANTS_GRAD = 1, /* an input that the VJP must give a gradient, if its field is "differentiable"; never "frozen" */
  PB_SHAPE_ONLY = 2, /* an input of which only the shape, dtype and device are read */
  PB_VALID_ADDRESS = 4, /* any tensor: you vouch that its GPU can reach its data, so the driver is not asked */
  PB_KEEP_LAYOUT = 8 /* an input whose shape and strides an output may have, as an elementwise op's does; version 2 */
};

/* Uses `tensor`'s memory with no copy. The call owns `tensor` from now on, even if this fails: its deleter runs once,
 * when the last work on it has been queued and no result views it. With a null deleter, the struct is not read after
 * this returns, and it is for you to keep the data alive that long. */
pb_status pb_call_set(pb_call* call, pb_group group, const char* name, struct DLManagedTensorVersioned* tensor,
                      uint32_t flags);

/* The tensors that can be got, in the order of declaration. A name is valid until the next infer, forward or vjp. */
pb_status pb_call_count(const pb_call* call, pb_group group, size_t* count);
pb_status pb_call_name(const pb_call* call, pb_group group, size_t index, const char** name);
/* A view with no copy. Run its deleter once, on any thread. Strides are always given, and `byte_offset` is 0. */
pb_status pb_call_get(const pb_call* call, pb_group group, const char* name, struct DLManagedTensorVersioned** tensor);

/* Checks the call, and gives PB_OUTPUT and PB_SAVED as tensors with null data. It needs no data and no GPU. PB_SAVED
 * lacks the "optional" aux: whether each exists, its shape and its dtype are the kernel's choice, which depends on the
 * shapes, attributes, device and wanted gradients but never on values. PB_SAVED is empty if no gradient is wanted. */
pb_status pb_call_infer(pb_call* call);

/* Runs the op, and lets go of the inputs that the VJP does not read. Do not change the others until then.
 * Outputs are row-major, except views, those made in place, and as PB_KEEP_LAYOUT allows. */
pb_status pb_call_forward(pb_call* call);

/* Runs the VJP, once, and lets go of the outputs, saved tensors and cotangents. It never writes to yours, but a
 * gradient may be a view of a cotangent or of another gradient, with any strides.
 *
 * It follows `pb_call_forward`, or takes its place in a new call that restores one: the same op, attributes and seed;
 * the same inputs and PB_WANTS_GRAD, for which PB_SHAPE_ONLY will do; and all of the forward's PB_SAVED.
 *
 * With cotangents called "2:NAME" as well, it runs the VJP of that VJP; see docs/c-api.md. */
pb_status pb_call_vjp(pb_call* call);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif
