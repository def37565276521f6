#pragma once

#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace attnkit {

/// A call was refused, and nothing was written. what() reads "<operator>: <argument> <problem>".
class ArgumentError : public std::invalid_argument {
 public:
  ArgumentError(const std::string& operator_name, const std::string& argument, const std::string& problem)
      : ArgumentError(operator_name, argument, std::vector{problem}) {}
  ArgumentError(const std::string& operator_name, const std::string& argument, std::vector<std::string> phrases)
      : std::invalid_argument(operator_name + ": " + argument + " " + joined(phrases)),
        operator_name_(operator_name),
        argument_(argument),
        problem_(joined(phrases)),
        phrases_(std::move(phrases)) {}

  const std::string& operator_name() const { return operator_name_; }
  const std::string& argument() const { return argument_; }
  const std::string& problem() const { return problem_; }
  /// The problem in pieces. Those at odd indices are the names of other arguments, for a wrapper to put its own.
  const std::vector<std::string>& phrases() const { return phrases_; }

 private:
  static std::string joined(const std::vector<std::string>& phrases) {
    return std::accumulate(phrases.begin(), phrases.end(), std::string());
  }

  std::string operator_name_, argument_, problem_;
  std::vector<std::string> phrases_;
};

/// The device or its driver failed.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace attnkit
