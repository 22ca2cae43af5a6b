/* RocksDB's block cache, used for indexes and filters alone. RocksDB would look there for every
 * block of rows too, and those misses are a fifth of the cost of a merge. */
#ifndef EMBC_STORAGE_INDEX_CACHE_H
#define EMBC_STORAGE_INDEX_CACHE_H

#include <rocksdb/cache.h>

namespace embc {

class IndexCache final : public rocksdb::Cache {
    using Slice = rocksdb::Slice;

  public:
    explicit IndexCache(std::shared_ptr<Cache> inner) : inner_(std::move(inner)) {}

    /* Indexes and filters are asked for with high priority. */
    Handle *Lookup(const Slice &key, const CacheItemHelper *, const CreateCallback &,
                   Priority priority, bool, rocksdb::Statistics *) override {
        return priority == Priority::HIGH ? inner_->Lookup(key) : nullptr;
    }

    /* The rest is passed on. */
    using Cache::Insert;
    using Cache::Release;
    const char *Name() const override {
        return "embcache.indexes";
    }
    rocksdb::Status Insert(const Slice &key, void *value, size_t charge, DeleterFn deleter,
                           Handle **handle, Priority priority) override {
        return inner_->Insert(key, value, charge, deleter, handle, priority);
    }
    Handle *Lookup(const Slice &key, rocksdb::Statistics *) override {
        return inner_->Lookup(key);
    }
    bool Ref(Handle *handle) override {
        return inner_->Ref(handle);
    }
    bool Release(Handle *handle, bool erase_if_last) override {
        return inner_->Release(handle, erase_if_last);
    }
    void *Value(Handle *handle) override {
        return inner_->Value(handle);
    }
    void Erase(const Slice &key) override {
        inner_->Erase(key);
    }
    uint64_t NewId() override {
        return inner_->NewId();
    }
    void SetCapacity(size_t bytes) override {
        inner_->SetCapacity(bytes);
    }
    void SetStrictCapacityLimit(bool strict) override {
        inner_->SetStrictCapacityLimit(strict);
    }
    bool HasStrictCapacityLimit() const override {
        return inner_->HasStrictCapacityLimit();
    }
    size_t GetCapacity() const override {
        return inner_->GetCapacity();
    }
    size_t GetUsage() const override {
        return inner_->GetUsage();
    }
    size_t GetUsage(Handle *handle) const override {
        return inner_->GetUsage(handle);
    }
    size_t GetPinnedUsage() const override {
        return inner_->GetPinnedUsage();
    }
    size_t GetCharge(Handle *handle) const override {
        return inner_->GetCharge(handle);
    }
    DeleterFn GetDeleter(Handle *handle) const override {
        return inner_->GetDeleter(handle);
    }
    void
    ApplyToAllEntries(const std::function<void(const Slice &, void *, size_t, DeleterFn)> &callback,
                      const ApplyToAllEntriesOptions &options) override {
        inner_->ApplyToAllEntries(callback, options);
    }
    void EraseUnRefEntries() override {
        inner_->EraseUnRefEntries();
    }

  private:
    std::shared_ptr<Cache> inner_;
};

} // namespace embc
#endif
