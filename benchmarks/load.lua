-- wrk -s load.lua URL -- BODY_FILE PATHS_FILE [HEADER VALUE]...
-- Posts one body to each of the paths in turn, and prints a summary as JSON.
-- In a header's value, "#" stands for the path's place, in 16 digits.
local prepared, turn = {}, 0

function init(args)
  local file = assert(io.open(args[1], "rb"))
  wrk.method, wrk.body = "POST", file:read("*a")
  for path in io.lines(args[2]) do
    for i = 3, #args, 2 do
      wrk.headers[args[i]] = args[i + 1]:gsub("#", ("%016x"):format(#prepared + 1))
    end
    wrk.path = path
    table.insert(prepared, wrk.format())
  end
  if #prepared > 1 then -- without a `request` function, wrk sends one fixed request and never enters Lua
    request = function()
      turn = turn % #prepared + 1
      return prepared[turn]
    end
  end
end

function done(summary, latency)
  local failures = 0
  for _, count in pairs(summary.errors) do
    failures = failures + count
  end
  local format = '{"rate": %f, "p99_ms": %f, "failures": %d}'
  print(format:format(summary.requests * 1e6 / summary.duration, latency:percentile(99) / 1e3, failures))
end
