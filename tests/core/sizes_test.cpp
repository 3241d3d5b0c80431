#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

TEST(Sizes, AreReadAsPeopleTypeThem) {
    EXPECT_EQ(ParseSize("4096"), 4096U);
    EXPECT_EQ(ParseSize("2G"), 2 * kGiB);
    EXPECT_EQ(ParseSize(" 1.5 GiB "), 1536 * kMiB);
    EXPECT_EQ(ParseSize("512mb"), 512 * kMiB);
    EXPECT_EQ(ParseSize(".5k"), 512U);
    EXPECT_EQ(ParseSize("80%", 1000), 800U);
    EXPECT_EQ(ParseSize("Unlimited"), kUnlimited);
    EXPECT_EQ(ParseSize("18446744073709551615"), kUnlimited);
}

TEST(Sizes, AreExactUpToSixtyFourBits) {
    EXPECT_EQ(ParseSize("9007199254740993"), (std::size_t{1} << 53U) + 1);
    EXPECT_EQ(ParseSize("18446744073709551614.000 bytes"), kUnlimited - 1);
    EXPECT_EQ(ParseSize("16777215.99999999999999999999999T"), kUnlimited);
    EXPECT_EQ(ParseSize("0.0000000000009094947017729282379150390625T"), 1U);
    EXPECT_EQ(ParseSize("5."), 5U);
    EXPECT_EQ(ParseSize("33.3%", 1000), 333U);
    EXPECT_EQ(ParseSize("100.0%", kUnlimited), kUnlimited);
    for (const char* const text : {"18446744073709551616", "16777216T"}) {
        EXPECT_THAT(MessageOf<InvalidArgument>([&] { return ParseSize(text); }),
                    HasSubstr("exceeds 64 bits"));
    }
    for (const char* const text : {"100.001%", "18446744073709551616%"}) {
        EXPECT_THAT(MessageOf<InvalidArgument>([&] { return ParseSize(text, 10); }),
                    HasSubstr("exceed 100%"));
    }
}

TEST(Sizes, ThatCouldMeanAnythingElseAreRefused) {
    for (const char* const text :
         {"", "G", "-1G", "1,5G", "1.2.3", "1e9", "2 gigs", "101%", "1.5", "99999999T", "nan",
          "0x10", "1G2", ".", "1.0000000000000000000000001"}) {
        EXPECT_THAT(MessageOf<InvalidArgument>([&] { return ParseSize(text, 100); }),
                    HasSubstr(text));
    }
    EXPECT_THROW(static_cast<void>(ParseSize("50%")), InvalidArgument);
}

TEST(Sizes, AreWrittenInBinaryUnits) {
    EXPECT_EQ(FormatBytes(1023), "1023 B");
    EXPECT_EQ(FormatBytes(kMiB), "1 MiB");
    EXPECT_EQ(FormatBytes(1536 * kMiB), "1.50 GiB");
    EXPECT_EQ(FormatBytes(kUnlimited), "16.00 EiB");
}

}  // namespace
}  // namespace drv_gpu_lib::test
