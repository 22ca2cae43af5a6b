CORE_OBJECTS += $(call objects,storage/*.c storage/*.cc)
CORE_LIBS += -lrocksdb -luring -lxxhash
