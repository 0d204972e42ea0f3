// Trains three rows toward all ones, against a running node.
//
//   g++ -std=c++20 train.cpp $(pkg-config --cflags --libs embank) -o train
//   ./train 127.0.0.1:7400
//
// Or build it with the meson.build beside it.
#include <embank/client.h>

#include <iostream>

int main(int count, char** words) {
  try {
    const auto store = embank::Store::connect(count > 1 ? words[1] : "127.0.0.1:7400");
    const embank::Table users =
        store.create_table({.name = "users", .dim = 4, .optimizer = embank::Optimizer::sgd(0.5)});

    const std::vector<embank::Id> ids{7, -1, 1'000'000'000'000};
    for (int step = 0; step < 30; ++step) {
      const embank::Array<float> errors = users.pull(ids);
      for (float& value : errors) value -= 1;
      users.push(ids, errors);
    }
    std::cout << users.size() << " rows, the first starts with " << users.pull(ids)[0] << "\n";
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
