CORE_OBJECTS += $(call objects,storage/*.c storage/*/*.c storage/rocksdb/*.cc)
CORE_LIBS += -lrocksdb -luring -lxxhash
