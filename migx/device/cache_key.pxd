cpdef make_cache_key(owner, bytes device_key, arrays, tuple options)
