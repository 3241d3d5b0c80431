#include "tools/trace/trace.hpp"

#include <random>
#include <sstream>

#include "tests/support/device_test.hpp"
#include "tests/support/temporary_folder.hpp"

namespace drv_gpu_lib::test {
namespace {

using tools::Trace;

constexpr const char* kPlainTrace =
    "op,id,bytes,stream\nalloc,1,100,0\nalloc,2,50,7\nfree,1,100,0\nalloc,1,20,0\n";

Trace ParseTrace(const std::string& text) {
    std::istringstream input(text);
    return tools::ReadTrace(input, "t.csv");
}

/// "+100@0 -100@0": what each event does.
std::string Outline(const Trace& trace) {
    std::string outline;
    for (const tools::TraceEvent& event : trace.events) {
        outline += (event.is_free ? "-" : "+") +
                   std::to_string(trace.blocks.at(event.block).bytes) + "@" +
                   std::to_string(event.stream) + " ";
    }
    return outline;
}

void ExpectPlain(const std::string& text, std::size_t warnings = 0) {
    const Trace trace = ParseTrace(text);
    EXPECT_EQ(Outline(trace), "+100@0 +50@1 -100@0 +20@0 ") << text;
    EXPECT_EQ(trace.peak_live_bytes, 150U);
    EXPECT_EQ(trace.warnings.size(), warnings) << text;
}

std::string Replaced(const std::string& from, const std::string& to,
                     std::string text = kPlainTrace) {
    for (std::size_t at = text.find(from); at != std::string::npos;
         at = text.find(from, at + to.size())) {
        text.replace(at, from.size(), to);
    }
    return text;
}

TEST(TraceReader, ReadsFormatVersionOne) {
    ExpectPlain(kPlainTrace);
    const Trace stored = tools::ReadTrace(DRVGPU_SOURCE_DIR "/tests/tools/trace_v1.csv");
    EXPECT_EQ(Outline(stored), "+1000@0 +4096@1 -1000@1 +1@0 ");
    EXPECT_THAT(stored.tags, ::testing::ElementsAre("", "weights", "=a,\"b\""));
    EXPECT_THAT(stored.times_ns, ::testing::ElementsAre(0, 50, 200, 200));
    EXPECT_EQ(stored.blocks.at(1).type, MemoryType::Shared);
}

TEST(TraceReader, ReadsFormatVersionTwo) {
    using detail::CopySpace;
    using ::testing::ElementsAre;
    using ::testing::FieldsAre;
    const Trace stored = tools::ReadTrace(DRVGPU_SOURCE_DIR "/tests/tools/trace_v2.csv");
    EXPECT_EQ(Outline(stored), "+1000@0 -1000@0 ");
    EXPECT_EQ(stored.pools.at(stored.blocks.at(0).pool), "model");
    EXPECT_THAT(
        stored.copies,
        ElementsAre(FieldsAre(1000, 50, 40, 50'000'000'000, 1,
                              FieldsAre(Route::Staged, CopySpace::Pageable, CopySpace::Device)),
                    FieldsAre(600, 60, 25, 48'000'000'000, 0,
                              FieldsAre(Route::Direct, CopySpace::Device, CopySpace::Pinned)),
                    FieldsAre(8, 200, 0, 0, 0,
                              FieldsAre(Route::OnDevice, CopySpace::Device, CopySpace::Managed))));
    EXPECT_EQ(stored.allocator, "Theirs");
    EXPECT_THAT(stored.reserved_bytes, ElementsAre(2 * kMiB, 4 * kMiB));
    EXPECT_THAT(stored.warnings, ElementsAre(HasSubstr("recorded in part")));
}

TEST(TraceReader, StillIgnoresAVersionOneFilesColumnsThatVersionTwoNames) {
    ExpectPlain(Replaced("stream,x,y,z,w", "stream,route,route,duration_ns,reserved_bytes",
                         Replaced("\n", ",x,y,z,w\n")));
}

TEST(TraceReader, RefusesACopyThatItCannotPlace) {
    const auto refusal = [](const std::string& row) {
        return MessageOf<InvalidArgument>(
            [&] { ParseTrace("op,id,bytes,stream,route,from,to,duration_ns\n" + row + "\n"); });
    };
    EXPECT_THAT(refusal("copy,,8,0,fast,pinned,device,1"),
                HasSubstr("t.csv:2: the route is 'fast'"));
    EXPECT_THAT(refusal("copy,,8,0,direct,,device,1"), HasSubstr("the source is ''"));
    EXPECT_THAT(refusal("copy,,8,0,direct,pinned,device,-1"), HasSubstr("duration_ns is '-1'"));
}

TEST(TraceReader, WarnsThatTheLastNumberOfACopyMayBeCutShort) {
    const std::string text =
        "op,id,bytes,stream,route,from,to,link_bytes_per_s\ncopy,,8,0,direct,pinned,device,";
    EXPECT_THAT(ParseTrace(text + "55").warnings, ::testing::ElementsAre(HasSubstr("cut short")));
    EXPECT_THAT(ParseTrace(text).warnings, ::testing::IsEmpty());
}

TEST(TraceReader, TakesByteOrderMarks) {
    ExpectPlain(std::string("\xEF\xBB\xBF") + kPlainTrace);
    std::string little = "\xFF\xFE";
    std::string big = "\xFE\xFF";
    for (const char letter : std::string(kPlainTrace)) {
        little += {letter, '\0'};
        big += {'\0', letter};
    }
    ExpectPlain(little);
    ExpectPlain(big);
}

/// The file that holds `text` after a byte order mark.
std::string ToUtf16File(const std::u16string& text, bool big_endian) {
    std::string bytes;
    for (const char16_t unit : u"\uFEFF" + text) {
        const auto high = static_cast<char>(unit >> 8U);
        const auto low = static_cast<char>(unit & 0xFFU);
        bytes += {big_endian ? high : low, big_endian ? low : high};
    }
    return bytes;
}

TEST(TraceReader, DecodesUtf16AcrossTheBlocksThatItReads) {
    const std::u16string start = u"op,id,bytes,stream,tag\nalloc,1,8,0,";
    // Blank lines move the tag, one unit at a time, across the end of the first 64 KiB.
    for (std::size_t before_end = 0; before_end < 6; ++before_end) {
        std::u16string text = start + u"\u00E9\u4E2D\U0001F600!\n";
        text.insert(start.find(u'\n'), (32 * kKiB) - 1 - start.size() - before_end, u'\n');
        for (const bool big_endian : {false, true}) {
            EXPECT_THAT(ParseTrace(ToUtf16File(text, big_endian)).tags,
                        ::testing::ElementsAre("", "\u00E9\u4E2D\U0001F600!"));
        }
    }
}

TEST(TraceReader, MarksHalfASurrogatePairAndWarnsOfUtf16ThatWasCutOff) {
    const std::string file =
        ToUtf16File(u"op,id,bytes,stream,tag\nalloc,1,8,0,x\xD83Dy\xDE00z\nfree", false);
    const Trace trace = ParseTrace(file.substr(0, file.size() - 1));
    EXPECT_THAT(trace.tags, ::testing::ElementsAre("", "x?y?z"));
    EXPECT_THAT(trace.warnings, ::testing::ElementsAre(HasSubstr("t.csv:3: left out")));
}

TEST(TraceReader, KeepsOnlyWellFormedUtf8InATag) {
    for (const auto& [written, read] : std::vector<std::pair<std::string, std::string>>{
             {"\u00E9\uFFFD\U0010FFFF", "\u00E9\uFFFD\U0010FFFF"},
             {"\u00E9\xFF", "\u00E9?"},
             {"\xE9t\xE9", "?t?"},
             {"\xC0\xAF", "??"},
             {"\xE0\x9F\xBF", "???"},
             {"\xED\xA0\x80", "???"},
             {"\xF4\x90\x80\x80", "????"},
             {"\xF0\x9F\x98", "???"}}) {
        EXPECT_EQ(ParseTrace("op,id,bytes,stream,tag\nalloc,1,8,0," + written + "\n").tags.at(1),
                  read);
    }
}

TEST(TraceReader, TakesAnyLineEnd) {
    ExpectPlain(Replaced("\n", "\r\n"));
    ExpectPlain(Replaced("\n", "\r"));
    ExpectPlain(Replaced("20,0\n", "20,0"));
}

TEST(TraceReader, TakesSemicolonsTabsAndSpaces) {
    for (const char* const separator : {";", "\t", " , "}) ExpectPlain(Replaced(",", separator));
}

TEST(TraceReader, TakesQuotes) {
    ExpectPlain("\"" + Replaced("\n", "\"\n\"", Replaced(",", "\",\"")) + "\"\n");
}

TEST(TraceReader, TakesOtherCaseAndColumnOrder) {
    ExpectPlain(
        "Stream,,BYTES,Id,Op\n0,x,100,1,ALLOC\n7,,50.0,2,Alloc\n0,,,1,Free\n0,,20,1,alloc\n");
}

TEST(TraceReader, TakesAnExponentWhereEveryDigitIsWritten) {
    ExpectPlain(Replaced("100", "1.00E+02", Replaced("50", "5.000000000000000000e+01")));
    ExpectPlain(Replaced(",7", ",7E+00"));
}

TEST(TraceReader, TakesAColumnNameWrittenAsWords) {
    const Trace trace = ParseTrace("Op,Id,Bytes,Stream,Time Ns\nalloc,1,8,0,5\nfree,1,8,0,12\n");
    EXPECT_EQ(trace.times_ns, (std::vector<std::uint64_t>{0, 7}));
}

TEST(TraceReader, TakesBlankRowsAndATitle) {
    ExpectPlain("Allocations, run 3\nsep=,\n\n" + Replaced("\n", "\n,,,\n \n"));
}

TEST(TraceReader, WarnsOfALastLineThatWasCutOff) {
    for (const char* const stump : {"al", "alloc,3", "alloc,3,40,", "free,2,5", "alloc,3,\"4"}) {
        ExpectPlain(std::string(kPlainTrace) + stump, 1);
    }
    ExpectPlain(kPlainTrace + std::string(100, '\0'), 1);
    EXPECT_THAT(ParseTrace("op,id,stream,bytes\nalloc,1,0,10").warnings,
                ::testing::ElementsAre(HasSubstr("t.csv:2:")));
}

TEST(TraceReader, ReadsRmmsLog) {
    const std::string log =
        "Thread,Time,Action,Pointer,Size,Stream\n"
        "71,23:59:59.999990,allocate,0x7f00000000,100,0x0\n"
        "71,23:59:59.999995,allocate,7f00000200,50,0x55aa\n"
        "71,23:59:59.999996,allocate failure,(nil),999999999999,0\n"
        "71,23:59:59.999997,allocate,0x0,0,0x0\n"
        "71,00:00:00.000001,free,0x7F00000000,100,0\n"
        "72,00:00:00:000004,allocate,0x7f00000000,20,0x0\n";
    ExpectPlain(log, 1);
    EXPECT_THAT(ParseTrace(log).times_ns, ::testing::ElementsAre(0, 5000, 5000, 8000));
}

TEST(TraceReader, NamesTheFileLineAndCauseOfAnythingAmbiguous) {
    const auto refusal = [](const std::string& text) {
        return MessageOf<InvalidArgument>([&] { return ParseTrace(text); });
    };
    for (const auto& [row, cause] : std::vector<std::pair<std::string, std::string>>{
             {"alloc,2,1,0", "'2' is allocated while it is live"},

             {"free,2,51,0", "freed with 51 bytes, but was allocated with 50"},
             {"realloc,3,1,0", "the operation is 'realloc'"},
             {"it's,3,1,0", "the operation is 'it\\'s'"},
             {"alloc,3,-1,0", "bytes is '-1'"},
             {"alloc,3,1.05E+06,0", "bytes is '1.05E+06'"},
             {"alloc,3,1.055E+02,0", "bytes is '1.055E+02'"},
             {"alloc,3,E+0,0", "bytes is 'E+0'"},
             {"alloc,3,1.000,0", "bytes is '1.000'"},
             {"alloc,3,18446744073709551616,0", "not a whole number"},
             {"alloc,3,18446744073709551615,0", "no machine can address"},
             {"alloc,,1,0", "id is empty"},
             {"alloc,3,1,024,0", "5 cells"},
             {"alloc,3,1", "3 cells"},
             {"alloc,3,\"1,0", "quote"},
             {std::string(70'000, 'x'), "longer than the limit of 64 KiB"}}) {
        EXPECT_THAT(refusal(kPlainTrace + row + "\n"),
                    ::testing::AllOf(HasSubstr("t.csv:6: "), HasSubstr(cause)));
    }
    EXPECT_THAT(refusal(""), HasSubstr("no header"));
    EXPECT_THAT(refusal("alloc,1,1,0\n" + std::string(kPlainTrace)),
                HasSubstr("t.csv:1: an event comes before"));
    EXPECT_THAT(refusal("op,id,bytes\n"), HasSubstr("no column 'stream'"));
    EXPECT_THAT(refusal("op,id,bytes,stream,Bytes\n"), HasSubstr("two columns 'bytes'"));
    EXPECT_THAT(refusal("\x1F\x8B\x08"), HasSubstr("compressed"));
}

TEST(TraceReader, LeavesOutFreesFromBeforeTheRecordingButRefusesASecondFree) {
    const std::string begun = Replaced("stream\n", "stream\nfree,2,64,3\nfree,9,,0\n");
    ExpectPlain(begun, 1);
    EXPECT_THAT(ParseTrace(begun).warnings.at(0), HasSubstr("left out 2 frees"));
    for (const auto& [rows, cause] :
         {std::pair("free,9,,0\n", "t.csv:8: '9' is freed a second"),
          {"free,1,,0\nfree,1,,0\n", "t.csv:9: '1' is freed a second"}}) {
        const std::string text = begun + rows;
        EXPECT_THAT(MessageOf<InvalidArgument>([&] { return ParseTrace(text); }), HasSubstr(cause));
    }
}

TEST(TraceReader, LimitsOnlyTheStreamsThatAreInUseAtOnce) {
    const auto row = [](const char* op, std::size_t i) {
        return op + std::to_string(i) + ",8," + std::to_string(i) + "\n";
    };
    std::string in_turn = "op,id,bytes,stream\n" + row("alloc,", 0);
    std::string allocations = "op,id,bytes,stream\n";
    std::string frees;
    for (std::size_t i = 1; i <= tools::kMostTraceStreams + 1; ++i) {
        in_turn += row("alloc,", i) + row("free,", i);
        allocations += row("alloc,", i);
        frees += row("free,", i);
    }
    const Trace trace = ParseTrace(in_turn + row("free,", 0));
    EXPECT_EQ(trace.named_streams, tools::kMostTraceStreams + 2);
    EXPECT_EQ(trace.streams, 64U);
    const auto is_on_first = [](const tools::TraceEvent& event) { return event.stream == 0; };
    EXPECT_EQ(std::count_if(trace.events.begin(), trace.events.end(), is_on_first), 2);
    EXPECT_EQ(ParseTrace(allocations + frees).streams, 64U) << "blocks outlive their streams";
    const std::string again = allocations.substr(allocations.find('\n') + 1);
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { return ParseTrace(allocations + frees + again); }),
                HasSubstr("more than 4096 streams are in use at event 4097"));
}

TEST(TraceReader, SaysWhatReadsAPickle) {
    EXPECT_THAT(MessageOf<InvalidArgument>([] { return ParseTrace("\x80\x04}."); }),
                HasSubstr("python -m drvgpu report"));
}

TEST(TraceReader, RefusesAFileBeyondTheLimitWithoutReadingIt) {
    const TemporaryFolder folder;
    const std::string path = folder.Write("huge.csv", kPlainTrace);
    std::filesystem::resize_file(path, tools::kLargestTraceFile + 1);
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { return tools::ReadTrace(path); }),
                HasSubstr("limit of 4 GiB"));
    EXPECT_THAT(
        MessageOf<InvalidArgument>([&] { return tools::ReadTrace(folder.GetPath("none")); }),
        HasSubstr("No such file"));
}

TEST(TraceReader, GivesASoundTraceOrAPlaceForAnyDamage) {
    const std::string letters("0123456789,;\t\"\r\n\0-.xafl\xFF\xFE", 25);
    std::mt19937 random(7);
    std::size_t accepted = 0;
    for (int round = 0; round < 4000; ++round) {
        std::string text = round % 2 == 0 ? kPlainTrace
                                          : "op,id,bytes,stream,time_ns,type,tag\nalloc,1,9,0,5,"
                                            "SVM,\"a\"\"\"\nfree,1,9,1,6,,\n";
        for (std::size_t edits = 1 + (random() % 3); edits != 0; --edits) {
            text.replace(random() % text.size(), random() % 3, random() % 3,
                         letters[random() % letters.size()]);
        }
        try {
            const Trace trace = ParseTrace(text);
            std::vector<int> states(trace.blocks.size());
            for (const tools::TraceEvent& event : trace.events) {
                ASSERT_EQ(states.at(event.block)++, event.is_free ? 1 : 0) << text;
                ASSERT_LT(event.stream, trace.streams);
                ASSERT_LT(trace.blocks[event.block].tag, trace.tags.size());
            }
            ++accepted;
        } catch (const InvalidArgument& error) {
            ASSERT_THAT(error.what(), ::testing::ContainsRegex("^t\\.csv:[0-9]+: ."));
        }
    }
    EXPECT_GT(accepted, 100U);
    EXPECT_LT(accepted, 3900U);
}

}  // namespace
}  // namespace drv_gpu_lib::test
