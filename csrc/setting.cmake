# Each setting comes from -D, else from the environment, else from its default.
macro(kgfast_define_setting name default)
  if(NOT DEFINED ${name})
    set(${name} "$ENV{${name}}")
  endif()
  if("${${name}}" STREQUAL "")
    set(${name} "${default}")
  endif()
endmacro()
