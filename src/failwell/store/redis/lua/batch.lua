-- Guarded writes that Python has decided on. Each is a list of [expected reply, command], and a
-- list of commands. An argument that is a list, [n], stands for ARGV[n].

local function run(command)
  for i, part in ipairs(command) do
    if type(part) == 'table' then command[i] = ARGV[part[1]] end
  end
  return call(command[1], P .. command[2], unpack(command, 3))
end

local replies = {}
for i, write in ipairs(cjson.decode(ARGV[2])) do
  replies[i] = {}
  for _, guard in ipairs(write[1]) do
    if tostring(run(guard[2]) or '') ~= guard[1] then replies[i] = false end
  end
  for j, command in ipairs(replies[i] and write[2] or {}) do replies[i][j] = run(command) end
end
return replies
