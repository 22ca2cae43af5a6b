CORE_OBJECTS += $(call objects,storage/*.c storage/*/*.c storage/rocksdb/*.cc)
CORE_LIBS += -lrocksdb -luring -lxxhash

# The headers of RocksDB 10.7 and later need C++20.
$(call objects,storage/rocksdb/*.cc): FILE_FLAGS += -std=c++20

# ROCKSDB=PREFIX builds against the RocksDB there, in place of the system's.
ifdef ROCKSDB
$(call objects,storage/rocksdb/*.cc): FILE_FLAGS += -isystem $(ROCKSDB)/include
CORE_LIBS := $(patsubst -lrocksdb,$(ROCKSDB)/lib/librocksdb.so -Xlinker -rpath=$(ROCKSDB)/lib \
	-Xlinker --allow-shlib-undefined,$(CORE_LIBS))
endif
