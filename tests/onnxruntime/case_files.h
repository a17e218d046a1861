#ifndef KILN_TESTS_ONNXRUNTIME_CASE_FILES_H_
#define KILN_TESTS_ONNXRUNTIME_CASE_FILES_H_

// Reads the cases that run_cases.py wrote.

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "kiln/tests/support/fixtures.h"

namespace kiln {

using Case = std::map<std::string, MutableView>;

class CaseFilesTest : public IsaTest {
 protected:
  // Fails unless there are cases of each of the operators.
  void ForEachCase(const std::set<std::string>& operators,
                   absl::FunctionRef<void(const std::string&, const Case&)> check) {
    const char* folder = std::getenv("KILN_CASES");
    ASSERT_NE(folder, nullptr) << "run this program through run_cases.py";
    std::set<std::string> seen;
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      SCOPED_TRACE(entry.path().filename());
      std::ifstream file(entry.path());
      std::string op;
      file >> op;
      if (!operators.contains(op)) continue;
      seen.insert(op);
      check(op, Read(file));
    }
    EXPECT_EQ(seen, operators);
  }

 private:
  Case Read(std::istream& file) {
    Case tensors;
    std::string name, type;
    for (size_t rank = 0; file >> name >> type >> rank;) {
      std::vector<int64_t> extents(rank);
      for (int64_t& extent : extents) file >> extent;
      const auto dtype = static_cast<DType>(
          std::ranges::find(internal::kDTypes, type, &internal::DTypeInfo::name) -
          internal::kDTypes.begin());
      Values values(ValueOf(Layout::Strided(dtype, extents, {}).ElementCount()));
      std::string word;  // A stream would not read "nan" or "inf" as a number.
      for (double& value : values) value = file >> word ? std::strtod(word.c_str(), nullptr) : 0;
      tensors[name] = Make(dtype, extents, values);
    }
    return tensors;
  }
};

}  // namespace kiln

#endif  // KILN_TESTS_ONNXRUNTIME_CASE_FILES_H_
