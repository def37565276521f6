// Builds an ArgumentError from pieces, and keeps apart those that name arguments.
#pragma once

#include <sstream>

#include "attnkit/error.h"

namespace attnkit {

// An argument's name: "kv_lens", "extra.cache.scale" for a field of a record, or "outs[3]".
struct Name {
  const char* path[3] = {};
  int index = -1;

  // A field of this argument, or a plain name if this one is empty.
  Name operator/(const char* field) const {
    Name name = *this;
    name.path[!path[0] ? 0 : !path[1] ? 1 : 2] = field;
    return name;
  }

  std::string text() const {
    std::string joined;
    for (const char* part : path) {
      if (part) joined.append(joined.empty() ? "" : ".").append(part);
    }
    return index < 0 ? joined : joined + "[" + std::to_string(index) + "]";
  }
};

// The pieces finish a sentence whose subject is the argument. Each is a Name, or can be streamed.
template <class... Pieces>
[[noreturn, gnu::cold]] void refuse(const char* operator_name, const Name& argument, const Pieces&... pieces) {
  std::vector<std::string> phrases;
  std::ostringstream text;
  const auto add = [&]<class Piece>(const Piece& piece) {
    if constexpr (std::is_convertible_v<Piece, Name>) {
      phrases.insert(phrases.end(), {text.str(), static_cast<Name>(piece).text()});
      text.str("");
    } else {
      text << piece;
    }
  };
  (add(pieces), ...);
  phrases.push_back(text.str());
  throw ArgumentError(operator_name, argument.text(), std::move(phrases));
}

}  // namespace attnkit
