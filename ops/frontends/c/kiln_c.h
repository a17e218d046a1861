#ifndef KILN_OPS_C_KILN_C_H_
#define KILN_OPS_C_KILN_C_H_

// Kiln for C99, and for any language that can call C. The C++ headers say more about each
// operation.
//
// Errors. A function that can fail returns a kiln_status. Nothing throws, prints or aborts, and
// after a wrong argument nothing has been written. A failed call leaves its handle as it was.
//
// Ownership. Each handle is released once, by its destroy function, which accepts NULL. Handles may
// be destroyed in any order: each keeps alive what it needs. Other pointers are borrowed for the
// call, unless stated.
//
// Threads. Handles are immutable, and any number of threads may use one at once.
//
// Options. Set `size` to the struct's sizeof and zero what you don't use: zero is every field's
// default, and a NULL pointer gives them all. Later releases add fields only at the end, and
// only to structs that have a `size`. Flags and enumerations are int32_t. A flag that is off by
// default is on unless it is zero, and any other is turned off by a negative value.

#include <stddef.h>
#include <stdint.h>

#include "kiln/core/base/api.h"
#include "kiln/ops/version.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors

typedef enum kiln_status {
  KILN_OK = 0,
  KILN_INVALID_ARGUMENT = 1,
  KILN_OUT_OF_MEMORY = 2,
  KILN_UNSUPPORTED = 3,  // Such as an option or a file from a newer release.
  KILN_NOT_FOUND = 4,
  KILN_DAMAGED = 5,  // A file is truncated or corrupt.
  KILN_CALLBACK_FAILED = 6,
  KILN_SYSTEM_ERROR = 7
} kiln_status;

// Why the calling thread's last failed call failed. Valid until its next failure.
KILN_API const char* kiln_last_error(void);
// The library's release, such as "0.2.0". The text is static.
KILN_API const char* kiln_version(void);

// ---- Views

enum { KILN_F32, KILN_F16, KILN_BF16, KILN_I32, KILN_I16, KILN_U16, KILN_I8, KILN_U8 };
enum { KILN_MAX_RANK = 7 };

// Borrowed elements. Strides count elements, and may be negative or zero. The last two axes are a
// matrix's rows and columns, and any before them are batch axes.
typedef struct kiln_view {
  void* data;  // Only an output's is written.
  int32_t dtype;
  int32_t rank;
  int64_t extents[KILN_MAX_RANK];
  int64_t strides[KILN_MAX_RANK];
} kiln_view;

// Row-major views. Making a view checks nothing.
KILN_API kiln_view kiln_vector(const void* data, int32_t dtype, int64_t size);
KILN_API kiln_view kiln_matrix(const void* data, int32_t dtype, int64_t rows, int64_t cols);
KILN_API kiln_view kiln_tensor(const void* data, int32_t dtype, int32_t rank,
                               const int64_t* extents);
KILN_API kiln_view kiln_transposed(kiln_view view);

// ---- Contexts

// Threads, an ISA and generated code. Wherever one is taken, NULL is the process's default.
typedef struct kiln_context kiln_context;

// Calls task(argument, i) once for each i below `count`, on any threads and in any order, and
// returns when all have returned. May be called from several threads at once.
typedef void (*kiln_parallel_for)(void* user, int32_t count,
                                  void (*task)(void* argument, int32_t i), void* argument);

typedef struct kiln_context_options {
  size_t size;
  // The host's pool, which must outlive the context and its plans. NULL gives Kiln's own.
  kiln_parallel_for parallel_for;
  void* user;
  int32_t threads;  // At most this many. Required with parallel_for.
  int32_t flush_denormals;
  const char* isa;           // Use nothing beyond this one, such as "avx2".
  size_t code_budget_bytes;  // Zero means 32 MiB.
  const char* tuning_file;   // NULL takes KILN_TUNING, if that is set.
} kiln_context_options;

typedef struct kiln_context_info {
  size_t size;      // Set by the caller.
  const char* isa;  // Static.
  int32_t threads;
  int64_t kernels;  // Generated so far.
  size_t code_bytes;
  const char* isa_reason;  // Why that ISA. It lives as long as the context.
} kiln_context_info;

KILN_API kiln_status kiln_context_create(const kiln_context_options* options,
                                         kiln_context** context);
KILN_API kiln_status kiln_context_get_info(const kiln_context* context, kiln_context_info* info);
KILN_API void kiln_context_destroy(kiln_context* context);

// ---- Packed weights

// W[K, N] in the layout that kernels read.
typedef struct kiln_weights kiln_weights;

typedef struct kiln_bytes {
  const void* data;
  size_t size;
} kiln_bytes;

enum { KILN_NO_ZERO_POINTS, KILN_INTEGER_ZERO_POINTS, KILN_FLOAT_ZERO_POINTS };

typedef struct kiln_pack_options {
  size_t size;
  const char* type;  // Such as "f32", "int8", "q4_0" or "nbits4". NULL keeps that of the source.
  int32_t dtype;  // Of the scales of nbits weights. For int8 weights without a view, of the values.
  int32_t zero_points;  // These two are for nbits weights.
  int32_t block_size;   // Zero means 32.
  // The caller's memory for all the packed columns, aligned to 64 bytes. It must outlive the
  // weights and their plans. With it, a packing function's `weights` may be NULL.
  void* memory;
  size_t memory_bytes;
  // The source may be only some of `total_cols` columns, from a multiple of 16 up to another or to
  // the last. Calls for different columns may run at once, and kiln_weights_wrap gives the whole.
  int64_t first_col;
  int64_t total_cols;
} kiln_pack_options;

typedef struct kiln_weights_info {
  size_t size;       // Set by the caller.
  const char* type;  // Static.
  int64_t n;
  int64_t k;
  size_t bytes;
} kiln_weights_info;

typedef struct kiln_weight_type_info {
  size_t size;       // Set by the caller.
  const char* name;  // Static. As kiln_pack_options.type takes it.
  // Its number in enum ggml_type, or -1 if ggml lacks it; the next two are then zero. kiln_pack
  // takes a type whose block is one weight, and kiln_pack_blocks the others.
  int32_t ggml_type;
  int32_t block_weights;
  int32_t block_bytes;
} kiln_weight_type_info;

// The types of weights that this library has are numbered from zero.
KILN_API int32_t kiln_weight_type_count(void);
KILN_API kiln_status kiln_weight_type_get_info(int32_t index, kiln_weight_type_info* info);
// Gives KILN_NOT_FOUND for a type that Kiln lacks.
KILN_API kiln_status kiln_weight_type_of_ggml(int32_t ggml_type, kiln_weight_type_info* info);

// Each packs a copy: of a KxN view, of ggml's N rows of blocks, or of the inputs of ONNX Runtime's
// MatMulNBits. The last two need the options to name a type.
KILN_API kiln_status kiln_pack(const kiln_context* context, const kiln_view* w,
                               const kiln_pack_options* options, kiln_weights** weights);
KILN_API kiln_status kiln_pack_blocks(const kiln_context* context, kiln_bytes blocks, int64_t n,
                                      int64_t k, const kiln_pack_options* options,
                                      kiln_weights** weights);
KILN_API kiln_status kiln_pack_nbits(const kiln_context* context, kiln_bytes codes,
                                     kiln_bytes scales, kiln_bytes zero_points, int64_t n,
                                     int64_t k, const kiln_pack_options* options,
                                     kiln_weights** weights);
// These two need the options to name a type. The second takes what was packed into their memory.
KILN_API kiln_status kiln_packed_weights_bytes(int64_t n, int64_t k,
                                               const kiln_pack_options* options, size_t* bytes);
KILN_API kiln_status kiln_weights_wrap(int64_t n, int64_t k, const kiln_pack_options* options,
                                       kiln_weights** weights);

KILN_API kiln_status kiln_weights_get_info(const kiln_weights* weights, kiln_weights_info* info);
// Writes the values to a KxN view: exactly, or dequantised as their type defines.
KILN_API kiln_status kiln_weights_unpack(const kiln_weights* weights, const kiln_view* w);
// Writes column columns[i] to row i of a view with K columns, as an embedding table is read.
KILN_API kiln_status kiln_weights_unpack_columns(const kiln_weights* weights,
                                                 const int32_t* columns, size_t count,
                                                 const kiln_view* rows);
// The size of N rows of ggml's blocks of a type, such as "q4_0".
KILN_API kiln_status kiln_block_bytes(const char* type, int64_t n, int64_t k, size_t* bytes);
// Gives back the bytes that kiln_pack_blocks took. The buffer has exactly their size.
KILN_API kiln_status kiln_weights_export_blocks(const kiln_weights* weights, void* blocks,
                                                size_t bytes);
KILN_API void kiln_weights_destroy(kiln_weights* weights);

// ---- Packed-weight files

typedef struct kiln_file kiln_file;

typedef struct kiln_named_weights {
  const char* name;
  const kiln_weights* weights;
} kiln_named_weights;

// An attachment: bytes that lie beside the weights, such as a model's other tensors. The two share
// one set of names.
typedef struct kiln_named_bytes {
  const char* name;
  kiln_bytes bytes;
} kiln_named_bytes;

typedef struct kiln_file_options {
  size_t size;
  // Whether getting weights checks them against their checksum: no if negative, and otherwise yes.
  int32_t verify;
} kiln_file_options;

// The file appears whole or not at all. A read-only one is refused.
KILN_API kiln_status kiln_file_save(const char* path, const kiln_named_weights* entries,
                                    size_t count);
KILN_API kiln_status kiln_file_save_with_attachments(const char* path,
                                                     const kiln_named_weights* entries,
                                                     size_t count,
                                                     const kiln_named_bytes* attachments,
                                                     size_t attachment_count);
// Maps the file and checks its index. The weights are checked when they are first asked for.
KILN_API kiln_status kiln_file_open(const char* path, kiln_file** file);
KILN_API kiln_status kiln_file_open_with_options(const char* path, const kiln_file_options* options,
                                                 kiln_file** file);
// These two give NULL past the last. A name lives as long as `file`.
KILN_API const char* kiln_file_name(const kiln_file* file, size_t index);
KILN_API const char* kiln_file_attachment_name(const kiln_file* file, size_t index);
// These three give KILN_NOT_FOUND for a name that the file lacks, and KILN_DAMAGED for data that
// fail their checksum.
KILN_API kiln_status kiln_file_get(const kiln_file* file, const char* name, kiln_weights** weights);
// Maps only these columns. Each end is a multiple of 16, or N.
KILN_API kiln_status kiln_file_get_columns(const kiln_file* file, const char* name, int64_t begin,
                                           int64_t end, kiln_weights** weights);
KILN_API kiln_status kiln_file_verify(const kiln_file* file, const char* name);
KILN_API void kiln_file_destroy(kiln_file* file);

typedef struct kiln_attachment kiln_attachment;

// It checks and fails as kiln_file_get does.
KILN_API kiln_status kiln_file_map_attachment(const kiln_file* file, const char* name,
                                              kiln_attachment** attachment);
// They are aligned to 64 bytes, and live as long as the attachment.
KILN_API kiln_bytes kiln_attachment_bytes(const kiln_attachment* attachment);
KILN_API void kiln_attachment_destroy(kiln_attachment* attachment);

// ---- Inputs

// A matrix that exists only as a way of producing blocks of it. Its lines are the rows of A or the
// columns of W, whichever it is passed as.
typedef struct kiln_source kiln_source;

typedef struct kiln_source_options {
  size_t size;
  // Sets element (i, j) of `block`, whose rows are contiguous, to the value of line first_line + i
  // at first_depth + j. Called from many threads at once. Anything but zero fails the operation.
  int32_t (*read)(void* user, int64_t first_line, int64_t first_depth, const kiln_view* block);
  void* user;  // Must outlive the source.
  int32_t dtype;
  int64_t lines;
  int64_t depth;
} kiln_source_options;

KILN_API kiln_status kiln_source_create(const kiln_source_options* options, kiln_source** source);
KILN_API void kiln_source_destroy(kiln_source* source);

// An operand of a product. Set one of the three.
typedef struct kiln_input {
  kiln_view view;
  const kiln_weights* weights;
  const kiln_source* source;
} kiln_input;

// ---- Epilogues

// Set at most one of the three; with none, it is the scalar zero. A view broadcasts against the
// output.
typedef struct kiln_operand {
  kiln_view view;
  int32_t per_call;  // Counts from 1 among kiln_call's operands.
  double scalar;
} kiln_operand;

// What a step makes of x, with the operands p, q, r and s.
enum {
  KILN_ADD = 1,  // x + p, as for a bias
  KILN_SUBTRACT,
  KILN_SUBTRACT_FROM,
  KILN_MULTIPLY,
  KILN_ADD_PRODUCT,  // x + p * q
  KILN_MIN,
  KILN_MAX,
  KILN_RELU,
  KILN_LEAKY_RELU,  // With the slope p.
  KILN_SIGMOID,
  KILN_TANH,
  KILN_SILU,
  KILN_GELU,
  KILN_GELU_TANH,
  KILN_DEQUANTIZE,  // From i32 to f32, times p.
  // round(x * p * q / r) + s, saturated, where s is a scalar. They round as gemmlowp, as TFLite's
  // single rounding, and as ONNX.
  KILN_REQUANTIZE_DOUBLE,
  KILN_REQUANTIZE_SINGLE,
  KILN_REQUANTIZE_FLOAT,
  KILN_INTEGER_SCALE,      // gemmlowp's: the offset p, multiplier q and shift r.
  KILN_FIXED_POINT_SCALE,  // The multiplier p, exponent q and scalar offset r.
  KILN_HARD_SWISH
};

typedef struct kiln_step {
  int32_t op;
  kiln_operand operands[4];  // Those that the op does not take must be zero.
} kiln_step;

// ---- Products and convolutions

typedef struct kiln_matmul_options {
  size_t size;
  const kiln_step* epilogue;  // NULL if, and only if, the count is zero.
  size_t epilogue_count;
  const float* alpha;  // NULL means one.
  float beta;
  // Whether a float A is quantised to meet quantised weights: yes if positive, no if negative, and
  // if zero only for block-quantised ones.
  int32_t quantize_activations;
  // Lets bf16 weights use the CPU's bf16 instructions, whose bits vary with the CPU.
  int32_t fast_math;
  kiln_operand a_zero_point;
  kiln_operand w_zero_point;
} kiln_matmul_options;

typedef struct kiln_conv_options {
  size_t size;
  const kiln_step* epilogue;  // NULL if, and only if, the count is zero.
  size_t epilogue_count;
  // Zero: images [N, spatial..., C] and a filter [O, spatial..., C / groups]. Else C is second.
  int32_t channels_first;
  int64_t strides[3];  // For each spatial axis. In these three, zero means one.
  int64_t dilations[3];
  int64_t groups;
  int64_t pad_before[3];
  int64_t pad_after[3];
  kiln_operand a_zero_point;
  kiln_operand w_zero_point;
  // The rest is new in 0.2. This lets 3x3 filters of floats at stride 1 use Winograd's method,
  // which rounds differently. Other convolutions, transposed ones among them, ignore it.
  int32_t fast_math;
  int64_t output_padding[3];  // Only for a transposed convolution.
} kiln_conv_options;

// What differs from one call to the next. It follows the rules for options.
typedef struct kiln_call {
  size_t size;
  const kiln_view* operands;  // For a plan's per_call operands.
  size_t operand_count;
  // With `shares` above zero, do only this share of the output, on the calling thread. The output
  // is complete once each share from 0 has been done, at once or in any order.
  int32_t share;
  int32_t shares;
  // Working memory of any alignment, for this call or share alone. NULL gives Kiln's own.
  void* scratch;
  size_t scratch_bytes;
} kiln_call;

// C[..., M, N] = epilogue(alpha * A[..., M, K] x W[..., K, N] + beta * C)
KILN_API kiln_status kiln_matmul(const kiln_context* context, const kiln_input* a,
                                 const kiln_input* w, const kiln_view* c,
                                 const kiln_matmul_options* options, const kiln_call* call);
// The least scratch for that call. The data of the views may be NULL.
KILN_API kiln_status kiln_matmul_scratch_bytes(const kiln_context* context, const kiln_input* a,
                                               const kiln_input* w, const kiln_view* c,
                                               const kiln_matmul_options* options,
                                               const kiln_call* call, size_t* bytes);

// Cross-correlation over one to three spatial axes.
KILN_API kiln_status kiln_conv(const kiln_context* context, const kiln_view* input,
                               const kiln_view* filter, const kiln_view* output,
                               const kiln_conv_options* options, const kiln_call* call);
// The least scratch for that call. The data of the views may be NULL.
KILN_API kiln_status kiln_conv_scratch_bytes(const kiln_context* context, const kiln_view* input,
                                             const kiln_view* filter, const kiln_view* output,
                                             const kiln_conv_options* options,
                                             const kiln_call* call, size_t* bytes);
// Writes as many extents as the input has.
KILN_API kiln_status kiln_conv_output_shape(const kiln_view* input, const kiln_view* filter,
                                            const kiln_conv_options* options, int64_t* extents);

// The same three for a transposed convolution. Its filter is [C, spatial..., O / groups] or, with
// channels_first, [C, O / groups, spatial...]. The padding is cut off the output, and
// output_padding lengthens its end.
KILN_API kiln_status kiln_conv_transpose(const kiln_context* context, const kiln_view* input,
                                         const kiln_view* filter, const kiln_view* output,
                                         const kiln_conv_options* options, const kiln_call* call);
KILN_API kiln_status kiln_conv_transpose_scratch_bytes(const kiln_context* context,
                                                       const kiln_view* input,
                                                       const kiln_view* filter,
                                                       const kiln_view* output,
                                                       const kiln_conv_options* options,
                                                       const kiln_call* call, size_t* bytes);
KILN_API kiln_status kiln_conv_transpose_output_shape(const kiln_view* input,
                                                      const kiln_view* filter,
                                                      const kiln_conv_options* options,
                                                      int64_t* extents);

// Weights or a filter with their options, ready for inputs of any size. It copies a filter, and the
// values of the options' views, and refuses a vector of the wrong length. What depends on the input
// and the output is checked by each run.
typedef struct kiln_plan kiln_plan;

KILN_API kiln_status kiln_plan_matmul(const kiln_context* context, const kiln_weights* weights,
                                      const kiln_matmul_options* options, kiln_plan** plan);
KILN_API kiln_status kiln_plan_conv(const kiln_context* context, const kiln_view* filter,
                                    const kiln_conv_options* options, kiln_plan** plan);
KILN_API kiln_status kiln_plan_conv_transpose(const kiln_context* context, const kiln_view* filter,
                                              const kiln_conv_options* options, kiln_plan** plan);
// Once a thread has run a shape, running it again takes no lock, allocates nothing and compiles
// nothing.
KILN_API kiln_status kiln_plan_run(const kiln_plan* plan, const kiln_input* input,
                                   const kiln_view* output, const kiln_call* call);
// In these three, the data of the views may be NULL. A warm-up counts as a run, but writes no
// output.
KILN_API kiln_status kiln_plan_scratch_bytes(const kiln_plan* plan, const kiln_input* input,
                                             const kiln_view* output, const kiln_call* call,
                                             size_t* bytes);
KILN_API kiln_status kiln_plan_warm_up(const kiln_plan* plan, const kiln_input* input,
                                       const kiln_view* output, const kiln_call* call);
// Writes a line for people: which kernel that run would use, and why. It is cut to `capacity`
// bytes, the last of them zero; 1024 are usually enough. Of the call, only the operands count.
KILN_API kiln_status kiln_plan_describe(const kiln_plan* plan, const kiln_input* input,
                                        const kiln_view* output, const kiln_call* call, char* text,
                                        size_t capacity);
KILN_API void kiln_plan_destroy(kiln_plan* plan);

// The arguments of one run of a product's plan, such as an expert and the rows routed to it.
typedef struct kiln_matmul_group {
  const kiln_plan* plan;
  kiln_input input;
  kiln_view output;
  const kiln_view* operands;  // For the plan's per_call operands. The kiln_call has none.
  size_t operand_count;
} kiln_matmul_group;

// Runs them all in one dispatch to the threads, with the bits that each would have alone. The plans
// share a context. No group may write what another reads or writes.
KILN_API kiln_status kiln_matmul_groups(const kiln_matmul_group* groups, size_t count,
                                        const kiln_call* call);
// The data of the views may be NULL.
KILN_API kiln_status kiln_matmul_groups_scratch_bytes(const kiln_matmul_group* groups, size_t count,
                                                      const kiln_call* call, size_t* bytes);

typedef struct kiln_expert_options {
  size_t size;
  int32_t quantize_activations;  // Negative keeps a float A as it is for block-quantised weights.
  int32_t fast_math;             // As for kiln_matmul.
} kiln_expert_options;

// C[token, slot, :] = A[token * R + slot % R, :] x experts[ids[token, slot]]
//
// `ids` is KILN_I32, and -1 gives a row of zeros. A is a matrix with R rows for each token, where R
// divides the number of slots: a view of floats, or quantised activations. The rows of A and C are
// contiguous, and the experts have one type and shape.
KILN_API kiln_status kiln_matmul_experts(const kiln_context* context, const kiln_input* a,
                                         const kiln_weights* const* experts, size_t count,
                                         const kiln_view* ids, const kiln_view* c,
                                         const kiln_expert_options* options, const kiln_call* call);
// Enough for any ids. The data of the views may be NULL. It is slow, so ask once for each shape.
KILN_API kiln_status kiln_matmul_experts_scratch_bytes(
    const kiln_context* context, const kiln_input* a, const kiln_weights* const* experts,
    size_t count, const kiln_view* ids, const kiln_view* c, const kiln_expert_options* options,
    const kiln_call* call, size_t* bytes);

// ---- Quantised activations

// Rows of A, quantised once for several products with block-quantised weights, or for all the
// shares of one. They give the same bits as A would. The handle only describes the caller's memory,
// which may have any alignment, must outlive it, and may be filled any number of times.
typedef struct kiln_activations kiln_activations;

// In these two, the weights give the type and K, and are not kept.
KILN_API kiln_status kiln_activations_bytes(const kiln_context* context,
                                            const kiln_weights* weights, int64_t rows,
                                            size_t* bytes);
KILN_API kiln_status kiln_activations_wrap(const kiln_context* context, const kiln_weights* weights,
                                           int64_t rows, void* memory, size_t memory_bytes,
                                           kiln_activations** activations);
// Fills the memory. With shares, it is complete once they have all returned. It needs no scratch.
KILN_API kiln_status kiln_activations_quantize(const kiln_activations* activations,
                                               const kiln_input* a, const kiln_call* call);
// One if they can be multiplied by these weights too, and otherwise zero.
KILN_API int32_t kiln_activations_suit(const kiln_activations* activations,
                                       const kiln_weights* weights);
// What to pass in place of A, as a kiln_input's source. It belongs to the activations.
KILN_API const kiln_source* kiln_activations_source(const kiln_activations* activations);
KILN_API void kiln_activations_destroy(kiln_activations* activations);

// ---- Attention

// Each is [..., heads, tokens, depth], of floats, with any strides. Query head h reads key-value
// head h / (heads / key-value heads).
typedef struct kiln_attention_inputs {
  kiln_view q;
  kiln_view k;
  kiln_view v;
  // The next two are absent if zeroed. The mask broadcasts to [..., heads, queries, keys]. Floats
  // are added to the scores, and minus infinity or the type's lowest finite value masks a key.
  // Among 8-bit integers, zero does.
  kiln_view mask;
  // i32, [..., keys]: the row of K and V that holds each key. A negative one masks it.
  kiln_view key_rows;
} kiln_attention_inputs;

typedef struct kiln_attention_options {
  size_t size;
  const float* scale;  // NULL means 1 / sqrt(depth).
  // For these two, the last query has the position of the last key.
  int32_t causal;
  int64_t window;  // If positive, masks the keys that are this far from the query, or farther.
  float soft_cap;  // If positive, a score s becomes soft_cap * tanh(s / soft_cap).
  // A float for each query head, or zeroed. A slope multiplies a mask of floats, or without one
  // minus the distance to each key. A sink is the score of one more key, whose value is zero.
  kiln_view alibi_slopes;
  kiln_view sinks;
  // "q8_0" or "q4_0" if that input is u8, with ggml's blocks along its last axis. Otherwise NULL.
  const char* k_type;
  const char* v_type;
} kiln_attention_options;

// output = softmax(scale * Q K^T + mask) V. A query's output depends only on that query and on the
// sequence of its unmasked keys and values. With none, it is zero.
KILN_API kiln_status kiln_attention(const kiln_context* context,
                                    const kiln_attention_inputs* inputs, const kiln_view* output,
                                    const kiln_attention_options* options, const kiln_call* call);
// The least scratch for that call. The data of the views may be NULL.
KILN_API kiln_status kiln_attention_scratch_bytes(const kiln_context* context,
                                                  const kiln_attention_inputs* inputs,
                                                  const kiln_view* output,
                                                  const kiln_attention_options* options,
                                                  const kiln_call* call, size_t* bytes);

// A copy of a layer's options, ready for any number of queries and keys. Its functions are as
// kiln_plan's.
typedef struct kiln_attention_plan kiln_attention_plan;

KILN_API kiln_status kiln_plan_attention(const kiln_context* context,
                                         const kiln_attention_options* options,
                                         kiln_attention_plan** plan);
KILN_API kiln_status kiln_attention_plan_run(const kiln_attention_plan* plan,
                                             const kiln_attention_inputs* inputs,
                                             const kiln_view* output, const kiln_call* call);
KILN_API kiln_status kiln_attention_plan_scratch_bytes(const kiln_attention_plan* plan,
                                                       const kiln_attention_inputs* inputs,
                                                       const kiln_view* output,
                                                       const kiln_call* call, size_t* bytes);
KILN_API kiln_status kiln_attention_plan_warm_up(const kiln_attention_plan* plan,
                                                 const kiln_attention_inputs* inputs,
                                                 const kiln_view* output, const kiln_call* call);
KILN_API kiln_status kiln_attention_plan_describe(const kiln_attention_plan* plan,
                                                  const kiln_attention_inputs* inputs,
                                                  const kiln_view* output, char* text,
                                                  size_t capacity);
KILN_API void kiln_attention_plan_destroy(kiln_attention_plan* plan);

// ---- Tuning

// A list of the shapes and types of calls. Unlike other handles it changes, on one thread at a
// time.
typedef struct kiln_problems kiln_problems;

KILN_API kiln_status kiln_problems_create(kiln_problems** problems);
// A plan on packed weights of this type, with M row-major rows of f32, or of u8 for "int8".
KILN_API kiln_status kiln_problems_add_layer(kiln_problems* problems, int64_t m, int64_t n,
                                             int64_t k, const char* type);
KILN_API void kiln_problems_destroy(kiln_problems* problems);

// Stopping adds to the list each distinct problem that the context has run since the start.
KILN_API kiln_status kiln_recording_start(const kiln_context* context);
KILN_API kiln_status kiln_recording_stop(const kiln_context* context, kiln_problems* problems);

typedef struct kiln_tune_result {
  const char* problem;
  const char* choice;
  int32_t candidates;
  double default_seconds;  // Equal to the next, unless a candidate won beyond the noise.
  double tuned_seconds;
} kiln_tune_result;

typedef struct kiln_tune_options {
  size_t size;
  double seconds;    // For all the problems together. Zero means 10.
  int32_t cold;      // Whether the weights come from DRAM in real use.
  const char* file;  // If not NULL, the results are merged into this tuning file.
  // Called often, with a fraction in 0..1. Anything but zero ends the search.
  int32_t (*progress)(void* user, double done);
  // Called at the end, for each problem in turn. The result and its text last only for that call.
  void (*report)(void* user, const kiln_tune_result* result);
  void* user;
} kiln_tune_options;

// Searches for faster ways to run the problems, and has the context use them. No result changes.
KILN_API kiln_status kiln_tune(const kiln_context* context, const kiln_problems* problems,
                               const kiln_tune_options* options);

#ifdef __cplusplus
}
#endif

#endif  // KILN_OPS_C_KILN_C_H_
