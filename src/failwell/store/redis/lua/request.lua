-- ARGV[1] is a request as JSON. It names a key by its place in KEYS.

local request = cjson.decode(ARGV[1])

-- A command is [name, key, arguments...], where [n] stands for n milliseconds from now and
-- {at: n} for ARGV[n]. Or it is {expected: [[reply, command]...], commands: [...]}.
local function run(command)
  if command.expected then
    for _, guard in ipairs(command.expected) do
      if tostring(run(guard[2]) or '') ~= guard[1] then return false end
    end
    for _, inner in ipairs(command.commands) do run(inner) end
    return 1
  end
  for i = 3, #command do
    local part = command[i]
    if type(part) == 'number' then
      command[i] = ('%d'):format(part)
    elseif type(part) == 'table' then
      command[i] = part.at and ARGV[part.at] or part[1] == 0 and NOW or ('%d'):format(now + part[1])
    end
  end
  return call(command[1], KEYS[command[2]], unpack(command, 3))
end

local function run_all(commands)
  for i = 1, #commands do commands[i] = run(commands[i]) end
  return commands
end
