#pragma once

#include <stdexcept>
#include <string>

namespace attnkit {

/// A call was refused, and nothing was written. what() reads "<operator>: <argument> <problem>".
class ArgumentError : public std::invalid_argument {
 public:
  ArgumentError(const std::string& operator_name, const std::string& argument, const std::string& problem)
      : std::invalid_argument(operator_name + ": " + argument + " " + problem),
        operator_name_(operator_name),
        argument_(argument),
        problem_(problem) {}

  const std::string& operator_name() const { return operator_name_; }
  const std::string& argument() const { return argument_; }
  const std::string& problem() const { return problem_; }

 private:
  std::string operator_name_, argument_, problem_;
};

/// The device or its driver failed.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace attnkit
