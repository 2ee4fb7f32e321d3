"""fastdp behind the interfaces of other libraries, none of which it imports until asked to."""
