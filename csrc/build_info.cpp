// In a file of their own, so that a new digest does not recompile the bindings.
namespace fastdp {

const char* interface_digest() { return FASTDP_INTERFACE_DIGEST; }
const char* source_digest() { return FASTDP_SOURCE_DIGEST; }

}  // namespace fastdp
