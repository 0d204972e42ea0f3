# A project of its own, which finds an installed embank through pkg-config. Copy it to start yours.
project('train', 'cpp', default_options: ['cpp_std=c++20'])

executable('train', 'train.cpp', dependencies: dependency('embank', version: '>=0.1'))
