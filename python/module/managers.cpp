#include "python/module/module.hpp"

namespace drv_gpu_lib::python {
namespace {

struct Pool : Manager {
    explicit Pool(std::shared_ptr<MemoryPool> made)
        : Manager{{std::shared_ptr<void>(), &static_cast<MemoryManager&>(*made)}},
          pool(std::move(made)) {}
    Pool(Pool&&) noexcept = default;
    ~Pool() { DropWithoutGil(pool); }

    std::shared_ptr<MemoryPool> pool;
};

Manager OpenShared(const std::string& backend, int index) {
    MemoryManager& memory = GetSharedDevice(ParseBackendType(backend), index).GetMemoryManager();
    return {{std::shared_ptr<void>(), &memory}};
}

Manager AdoptOpenCl(std::uintptr_t context, std::uintptr_t device, std::uintptr_t queue) {
    const auto gpu = std::make_shared<DrvGPU>(AdoptBackend(
        BackendType::OPENCL, 0, {ToPointer(context), ToPointer(device), ToPointer(queue)}));
    return {{gpu, &gpu->GetMemoryManager()}};
}

Pool OpenPool(const Manager& self, const std::string& name) {
    return Pool(std::make_shared<MemoryPool>(*self.memory, name));
}

Bytes AllocateBytes(const Manager& self, std::size_t bytes, MemoryType type, const Stream* stream,
                    bool zeroed, bool shareable) {
    const unsigned flags =
        (zeroed ? MemoryFlags::Zeroed : 0) | (shareable ? MemoryFlags::Shareable : 0);
    return {self.memory->AllocateBuffer(bytes, {type, Name(stream), flags})};
}

void DiscardExcept(const Pool& self,
                   const std::vector<std::pair<std::uintptr_t, std::size_t>>& blocks) {
    std::vector<std::pair<const void*, std::size_t>> spared;
    spared.reserve(blocks.size());
    for (const auto& [address, size] : blocks) spared.emplace_back(ToPointer(address), size);
    self.pool->DiscardExcept(spared);
}

nb::dict DescribePool(const Pool& self) {
    const PrivatePoolStatistics pool = self.pool->GetSnapshot();
    nb::dict figures;
    figures["name"] = pool.name;
    figures["live_bytes"] = pool.live_bytes;
    figures["live_count"] = pool.live_count;
    figures["peak_bytes"] = pool.peak_bytes;
    figures["total_bytes"] = pool.total_bytes;
    figures["total_count"] = pool.total_count;
    figures["reserved_bytes"] = pool.reserved_bytes;
    figures["peak_reserved_bytes"] = pool.peak_reserved_bytes;
    figures["host_bytes"] = pool.host_bytes;
    figures["suspended_bytes"] = pool.suspended_bytes;
    return figures;
}

IBackend& BackendOf(const Manager& self) {
    return self.memory->GetBackend();
}

void BindFacts(nb::class_<Manager>& manager) {
    manager
        .def_prop_ro("backend",
                     [](const Manager& self) { return ToString(BackendOf(self).GetType()); })
        .def_prop_ro("index",
                     [](const Manager& self) { return BackendOf(self).GetDeviceInfo().index; })
        .def_prop_ro("name",
                     [](const Manager& self) { return BackendOf(self).GetDeviceInfo().name; })
        .def_prop_ro(
            "total_memory",
            [](const Manager& self) { return BackendOf(self).GetDeviceInfo().total_memory; })
        .def(
            "statistics", [](const Manager& self) { return ToJson(self.memory->GetSnapshot()); },
            WithoutGil())
        .def(
            "report", [](const Manager& self) { return self.memory->GetStatistics(); },
            WithoutGil())
        .def("reset_statistics", [](const Manager& self) { self.memory->ResetStatistics(); })
        .def(
            "available",
            [](const Manager& self, MemoryType type) {
                return self.memory->GetAvailableMemory(type);
            },
            WithoutGil())
        .def("budget",
             [](const Manager& self, MemoryType type) { return self.memory->GetBudget(type); });
}

void BindControl(nb::class_<Manager>& manager) {
    manager
        .def(
            "set_budget",
            [](const Manager& self, std::size_t bytes, MemoryType type) {
                self.memory->SetBudget(bytes, type);
            },
            WithoutGil())
        .def(
            "reserve",
            [](const Manager& self, std::size_t bytes, MemoryType type) {
                self.memory->Reserve(bytes, type);
            },
            WithoutGil())
        .def(
            "trim",
            [](const Manager& self, std::size_t keep, std::optional<MemoryType> type) {
                return type ? self.memory->Trim(*type, keep) : self.memory->Trim(keep);
            },
            nb::arg("keep"), nb::arg("type").none() = nb::none(), WithoutGil())
        .def("synchronize", [](const Manager& self) { self.memory->Synchronize(); }, WithoutGil());
}

void BindMaking(nb::class_<Manager>& manager) {
    manager
        .def("allocate", &AllocateBytes, nb::arg("size"), nb::arg("type"), nb::arg("stream").none(),
             nb::arg("zeroed") = false, nb::arg("shareable") = false, WithoutGil())
        .def("create_pool", &OpenPool, WithoutGil())
        .def("create_stream",
             [](const Manager& self, bool timing, int priority) {
                 return Stream(BackendOf(self), {timing, priority});
             })
        // The stream keeps the owner of its handle.
        .def(
            "borrow_stream",
            [](const Manager& self, std::uintptr_t handle, bool timing, nb::handle /*owner*/) {
                return Stream::Borrow(BackendOf(self), ToPointer(handle), {timing});
            },
            nb::keep_alive<0, 4>())
        .def("create_shared_event",
             [](const Manager& self) { return SharedEvent(BackendOf(self)); })
        .def(
            "receive_event",
            [](const Manager& self, int socket) { return ReceiveEvent(socket, BackendOf(self)); },
            WithoutGil())
        .def(
            "receive",
            [](const Manager& self, int socket) {
                return Bytes{ReceiveBuffer(socket, *self.memory)};
            },
            WithoutGil())
        .def(
            "share",
            [](const Manager& self, const Bytes& bytes) {
                return Bytes{ShareBuffer(*bytes.buffer, *self.memory)};
            },
            WithoutGil());
}

}  // namespace

void BindManagers(nb::module_& module) {
    nb::class_<Manager> manager(module, "Manager");
    BindFacts(manager);
    BindControl(manager);
    BindMaking(manager);

    nb::class_<Pool, Manager>(module, "Pool")
        .def(
            "suspend",
            [](const Pool& self, std::optional<SuspendMode> mode) {
                mode ? self.pool->Suspend(*mode) : self.pool->Suspend();
            },
            nb::arg("mode").none(), WithoutGil())
        .def(
            "resume", [](const Pool& self) { self.pool->Resume(); }, WithoutGil())
        .def("discard_except", &DiscardExcept, WithoutGil())
        .def("describe", &DescribePool)
        .def(
            "owns",
            [](const Pool& self, std::uintptr_t address) {
                return self.pool->Owns(ToPointer(address));
            },
            WithoutGil())
        .def_prop_ro("mode", [](const Pool& self) { return self.pool->GetSuspendMode(); })
        // For the PyTorch plug-in, which takes a share of the pool.
        .def_prop_ro("address", [](const Pool& self) { return ToNumber(&self.pool); });

    module.def(
        "choose_backend",
        [](const std::string& name) {
            const BackendType type = ParseBackendType(name);
            return ToString(type == BackendType::AUTO ? ProbeBackend(type).type : type);
        },
        WithoutGil());
    module.def("open_shared", &OpenShared, WithoutGil());
    module.def("adopt_opencl", &AdoptOpenCl, WithoutGil());
    module.def("parse_size",
               [](const std::string& text, std::size_t whole) { return ParseSize(text, whole); });
}

}  // namespace drv_gpu_lib::python
