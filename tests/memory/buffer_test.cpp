#include <cstring>

#include "tests/support/device_test.hpp"
#include "tests/support/vector_buffer.hpp"

namespace drv_gpu_lib::test {
namespace {

class Buffers : public DeviceTest {
protected:
    /// A pooled and an unpooled buffer of each type that the device has.
    template <typename Check>
    void ForEachBuffer(std::size_t size, Check check) {
        for (const MemoryType type : Types()) {
            SCOPED_TRACE(ToString(type));
            check(*Memory().AllocateBuffer(size, type), type);
            GPUBuffer direct(&Backend(), size, type);
            check(direct, type);
        }
    }
};
DRVGPU_RUN_ON_ALL(Buffers);

TEST_P(Buffers, KeepWhatIsCopiedIn) {
    const Bytes data = MakeBytes(5003);
    ForEachBuffer(data.size(), [&](IMemoryBuffer& buffer, MemoryType type) {
        EXPECT_EQ(buffer.GetSize(), data.size());
        EXPECT_EQ(buffer.GetType(), type);
        ASSERT_TRUE(buffer.CopyFromHost(data.data(), 1001));
        ASSERT_TRUE(buffer.CopyFromHost(&data[1001], 4002, 1001));
        EXPECT_TRUE(SameBytes(ReadBytes(buffer), data));
        std::uint8_t last = 0;
        ASSERT_TRUE(buffer.CopyToHost(&last, 1, 5002));
        EXPECT_EQ(last, data.back());
        buffer.Wait();
        bool ready = buffer.IsReady();
        // An OpenCL poll has a deadline, which a busy machine can miss.
        for (int i = 0; !ready && IsOpenCl() && i < 100; ++i) {
            buffer.Wait();
            ready = buffer.IsReady();
        }
        EXPECT_TRUE(ready);
    });
}

TEST_P(Buffers, RefuseBadRangesAndKeepTheirContents) {
    const Bytes data = MakeBytes(64);
    ForEachBuffer(data.size(), [&](IMemoryBuffer& buffer, MemoryType /*type*/) {
        ASSERT_TRUE(buffer.CopyFromHost(data.data(), data.size()));
        Bytes other(128, 7);
        VectorBuffer small(8);
        EXPECT_FALSE(buffer.CopyFromHost(other.data(), 16, SIZE_MAX - 7));
        EXPECT_FALSE(buffer.CopyFromHost(other.data(), SIZE_MAX, 2));
        EXPECT_FALSE(buffer.CopyFromHost(other.data(), 0, 65));
        EXPECT_FALSE(buffer.CopyFromHost(nullptr, 1));
        EXPECT_FALSE(buffer.CopyToHost(nullptr, 1));
        EXPECT_FALSE(buffer.CopyToDevice(small, 9));
        EXPECT_FALSE(buffer.CopyToDevice(buffer, 8, 0, 57));
        EXPECT_FALSE(buffer.CopyToHost(other.data(), 65));
        EXPECT_THAT(GetLastError(), HasSubstr("65 bytes at offset 0 do not fit in a buffer of 64"));
        EXPECT_EQ(Errors().TakeAll().size(), 8U);
        EXPECT_EQ(other, Bytes(128, 7));
        EXPECT_TRUE(SameBytes(ReadBytes(buffer), data));
    });
}

TEST_P(Buffers, MayBeEmpty) {
    ForEachBuffer(0, [&](IMemoryBuffer& buffer, MemoryType type) {
        EXPECT_EQ(buffer.GetDevicePointer(), nullptr);
        EXPECT_TRUE(buffer.CopyFromHost(nullptr, 0));
        EXPECT_TRUE(buffer.CopyToHost(nullptr, 0));
        EXPECT_TRUE(buffer.CopyToDevice(buffer, 0));
        buffer.Unmap();
        EXPECT_TRUE(type == MemoryType::Device || buffer.Map());
        buffer.Wait();
        EXPECT_EQ(Memory().GetAllocationCount(), 0U);
    });
}

TEST_P(Buffers, AreBornMappedAndKeepTheirAddress) {
    const Bytes data = MakeBytes(300);
    ForEachBuffer(data.size(), [&](IMemoryBuffer& buffer, MemoryType type) {
        if (type == MemoryType::Device) {
            EXPECT_FALSE(buffer.Map());
            EXPECT_THAT(Errors().TakeOne(), HasSubstr("cannot be mapped"));
            EXPECT_EQ(buffer.GetMappedPointer(), nullptr);
            return;
        }
        void* const address = buffer.GetMappedPointer();
        ASSERT_EQ(address, buffer.GetDevicePointer());
        std::memcpy(address, data.data(), data.size());
        buffer.Unmap();
        buffer.Unmap();
        EXPECT_TRUE(SameBytes(ReadBytes(buffer), data));
        buffer.Wait();
        EXPECT_EQ(buffer.GetMappedPointer(), nullptr);
        EXPECT_TRUE(buffer.CopyFromHost("new", 3));
        EXPECT_TRUE(buffer.Map());
        EXPECT_TRUE(buffer.Map());
        ASSERT_EQ(buffer.GetMappedPointer(), address);
        EXPECT_EQ(std::memcmp(address, "new", 3), 0);
        buffer.Unmap();  // so that the next one is recycled from an unmapped block
    });
}

TEST_P(Buffers, AndKernelsSeeEachOthersWritesEveryTime) {
    constexpr std::size_t kCount = 1000;
    ForEachBuffer(kCount * 4, [&](IMemoryBuffer& buffer, MemoryType type) {
        if (type == MemoryType::Host) {
            EXPECT_THROW(DeviceAccess{buffer}, InvalidArgument);
            return;
        }
        Fill(buffer, kCount * 4, std::uint32_t{1});
        const tools::KernelArgument argument(buffer);
        for (std::uint32_t round = 1; round <= 3; ++round) {
            {
                const DeviceAccess access(buffer);
                const DeviceAccess nested(buffer);
                Add(argument, kCount, 10);
            }
            if (type == MemoryType::Device) continue;
            auto* const words = buffer.Data<std::uint32_t>();
            ASSERT_EQ(Words(words, words + kCount), Words(kCount, round * 11));
            std::fill_n(words, kCount, (round * 11) + 1);
        }
        EXPECT_EQ(ReadWords(buffer), Words(kCount, type == MemoryType::Device ? 31 : 34));
    });
}

TEST_P(Buffers, CopyOverlappingRangesAsMemmoveDoes) {
    constexpr std::size_t kSize = 70'000;
    ForEachBuffer(kSize, [&](IMemoryBuffer& buffer, MemoryType /*type*/) {
        Bytes model = MakeBytes(kSize);
        ASSERT_TRUE(buffer.CopyFromHost(model.data(), kSize));
        for (const auto& [from, to] :
             {std::pair{0U, 1U}, {3U, 0U}, {0U, 9000U}, {9000U, 1U}, {5U, 5U}}) {
            ASSERT_TRUE(buffer.CopyToDevice(buffer, 60'000, from, to));
            std::memmove(&model[to], &model[from], 60'000);
            ASSERT_TRUE(SameBytes(ReadBytes(buffer), model)) << from << " to " << to;
            if (from == 0 && to != 1) buffer.Unmap();
        }
    });
}

TEST_P(Buffers, CopyFromTheirOwnHostAddressAsMemmoveDoes) {
    const ScopedTransferOptions staged(kForcedStaging);
    ForEachBuffer(300'001, [&](IMemoryBuffer& buffer, MemoryType type) {
        if (type == MemoryType::Device) return;
        Bytes model = MakeBytes(300'001);
        ASSERT_TRUE(buffer.CopyFromHost(model.data(), model.size()));
        ASSERT_TRUE(buffer.CopyFromHost(buffer.Data(), 300'000, 1));
        std::memmove(&model[1], model.data(), 300'000);
        ASSERT_TRUE(buffer.CopyToHost(buffer.Data<char>() + 7, 900));
        std::memmove(&model[7], model.data(), 900);
        EXPECT_TRUE(SameBytes(ReadBytes(buffer), model));
    });
}

TEST_P(Buffers, StayWithTheDeviceUntilTheLastAccessEnds) {
    const auto buffer = Memory().AllocateBuffer(64, MemoryType::Shared);
    auto first = std::make_unique<DeviceAccess>(*buffer);
    auto second = std::make_unique<DeviceAccess>(*buffer);
    first.reset();
    EXPECT_EQ(buffer->GetMappedPointer(), nullptr);
    second.reset();
    EXPECT_NE(buffer->GetMappedPointer(), nullptr);
}

TEST_P(Buffers, OfATypeThatTheDeviceLacksAreRefused) {
    if (Has(MemoryType::SVM) && Has(MemoryType::Unified)) GTEST_SKIP() << "it has every type";
    for (const MemoryType type : {MemoryType::SVM, MemoryType::Unified}) {
        if (Has(type)) continue;
        EXPECT_THAT(MessageOf<Unsupported>([&] { return Memory().AllocateBuffer(8, type); }),
                    HasSubstr(ToString(type)));
        EXPECT_THROW(GPUBuffer(&Backend(), 0, type), Unsupported);
    }
}

TEST_P(Buffers, NeedAKnownTypeAndABackend) {
    // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): that is the bad input.
    EXPECT_THROW(GPUBuffer(&Backend(), 8, static_cast<MemoryType>(9)), InvalidArgument);
    EXPECT_THROW(GPUBuffer(nullptr, 8), InvalidArgument);
}

TEST_P(Buffers, OfSvmAreOfferedAsTheCapabilitiesSay) {
    const SVMCapabilities capabilities = SVMCapabilities::Get(&Backend());
    ASSERT_EQ(capabilities.HasSVM(), Has(MemoryType::SVM));
    EXPECT_EQ(SVMBuffer::IsSupported(&Backend()), capabilities.HasSVM());
    EXPECT_FALSE(SVMBuffer::IsSupported(nullptr));
    EXPECT_EQ(capabilities.GetBestSVMType() != SVMType::None, capabilities.HasSVM());
    if (capabilities.HasSVM()) {
        EXPECT_EQ(SVMBuffer(&Backend(), 8).GetType(), MemoryType::SVM);
    } else {
        EXPECT_THROW(SVMBuffer(&Backend(), 8), Unsupported);
    }
}

TEST_P(Buffers, OfSvmHaveTheKindThatWasAskedFor) {
    if (!Has(MemoryType::SVM)) GTEST_SKIP() << "the device has no SVM";
    const SVMCapabilities capabilities = SVMCapabilities::Get(&Backend());
    EXPECT_EQ(Memory().AllocateSVM(8)->GetSVMType(),
              capabilities.supports_fine_grain ? SVMType::FineGrain : SVMType::CoarseGrain);
    EXPECT_EQ(Memory().AllocateSVM(8, MemoryFlags::CoarseGrain)->GetSVMType(),
              SVMType::CoarseGrain);
    EXPECT_THROW(SVMBuffer(&Backend(), 8, MemoryFlags::CoarseGrain | MemoryFlags::FineGrain),
                 InvalidArgument);
    EXPECT_THROW(SVMBuffer(&Backend(), 8, MemoryFlags::WriteCombined), InvalidArgument);
    for (const auto& [flag, has] :
         {std::pair{MemoryFlags::FineGrain, capabilities.supports_fine_grain},
          {MemoryFlags::Atomics, capabilities.supports_atomic}}) {
        const auto make = [&, flags = flag] {
            return SVMBuffer(&Backend(), 8, flags).GetSVMType();
        };
        if (has) {
            EXPECT_EQ(make(), SVMType::FineGrain);
        } else {
            EXPECT_THAT(MessageOf<Unsupported>(make), HasSubstr("has no"));
        }
    }
}

TEST_P(Buffers, OutliveTheirFacade) {
    const Bytes data = MakeBytes(100);
    std::vector<std::shared_ptr<IMemoryBuffer>> survivors;
    std::weak_ptr<IBackend> backend;
    {
        const DrvGPU gpu(OpenTarget(GetParam()));
        backend = gpu.GetBackend().weak_from_this();
        for (const MemoryType type : Types())
            survivors.push_back(gpu.GetMemoryManager().AllocateBuffer(100, type));
        survivors.push_back(std::make_shared<GPUBuffer>(&gpu.GetBackend(), 100));
    }
    for (const auto& buffer : survivors) {
        EXPECT_TRUE(buffer->CopyFromHost(data.data(), data.size()));
        EXPECT_TRUE(SameBytes(ReadBytes(*buffer), data));
    }
    survivors.clear();
    EXPECT_TRUE(backend.expired());
}

}  // namespace
}  // namespace drv_gpu_lib::test
